"""The `[training]` table, which configures gradient-based training and the inner folds."""

from typing import Literal

from pydantic import Field

from jbc.options import Options


class TrainingOptions(Options):
    """Options for the optimiser, early stopping, augmentation and sample weights."""

    optimizer: Literal["adam", "sgd", "rmsprop"] = Field(
        "adam", description="The gradient-based optimiser: adam, sgd or rmsprop."
    )
    learning_rate: float = Field(
        1e-3, gt=0, description="The initial learning rate of a cosine decay schedule."
    )
    weight_decay: float = Field(
        1e-4, ge=0, description="The decoupled weight decay, which applies to kernels only."
    )
    l2: float = Field(
        10.0, gt=0, description="The L2 penalty of the linear probe (1/C in scikit-learn)."
    )
    fuzzy_width: float = Field(
        1.0, gt=0, description="A factor on the initial widths of the fuzzy membership functions."
    )
    batch_size: int = Field(
        32, ge=2, le=4096, description="The number of images or table rows per training step."
    )
    epochs: int = Field(20, ge=0, description="The maximum number of training epochs.")
    patience: int = Field(
        3,
        ge=1,
        description="The number of epochs without a lower validation loss before early stopping.",
    )
    warmup_epochs: int = Field(
        5,
        ge=1,
        description="For fine-tuning, the number of initial epochs that use a softmax instead of "
        "the fuzzy rules. The count is limited to half of training.epochs.",
    )
    augment: bool = Field(
        True, description="Augment the training images with random flips and 90° rotations."
    )
    upright: bool = Field(
        False, description="Restrict augmentation to horizontal flips, as ultrasound requires."
    )
    shift: float = Field(
        0.0,
        ge=0,
        le=0.5,
        description="The maximum random translation of a trained trunk's input, as a fraction of "
        "the image's height and width.",
    )
    linear_start: bool = Field(
        False,
        description="Initialise a trained trunk's head from a logistic regression on the "
        "handcrafted features.",
    )
    refit: bool = Field(
        False,
        description="After validating a trained trunk, retrain the trunk on the training and "
        "validation splits combined.",
    )
    patient_balance: float = Field(
        1.0,
        ge=0,
        le=1,
        description="The sample weighting within a class: 0 weights all images equally, and 1 "
        "weights all patients equally.",
    )
    inner_folds: int = Field(
        3,
        ge=2,
        le=20,
        description="The number of inner cross-validation folds, grouped by patient, that validate "
        "a model with frozen trunks.",
    )
