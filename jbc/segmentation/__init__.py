"""Train segmentation networks, predict masks, and pool a trunk's tokens under predicted masks."""
