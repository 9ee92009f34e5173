"""Hashes of the pretrained weights whose licences allow redistribution."""

OPEN_WEIGHT_HASHES = {
    "5735a4d9ec0f5facefff6693c063d8ac5f75ccb7c561ec4c856e1156aa4bbe92": "resnet18",
    "962f3558fb71772a9c780ad0588b07d548d93e8bca60998621db9855f56beb15": "resnet34",
    "5cd77fc4c4cddebb8777b6641a6390ffbdae9f2a2a2231e8baed78ca8c0be9af": "resnet50",
    "1826586086807260b5ee7cc3b11214f6b7a118c0bffe78156957ea95454eb3e1": "dinov2-small",
    "46b7e98cdf1cccc1d3f2afc28d432763a0e9838534e65b41eaceb9b2a960df5f": "dinov2-base",
}
"""A mapping from the `hash_weights` digest of redistributable weights to the trunk name.

The digest identifies a local copy of the published weights, regardless of the file name.
"""
