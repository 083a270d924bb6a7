"""The numbers that decide what `auto` does. docs/auto.md explains them, and shows what each mechanism is worth."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    remembered: int = 6  # conditions of each kind, besides the present one
    starved_after: int = 500  # learning jobs refused in a row

    # Which view is the clear one
    clarity: float = 0.3  # a change in the logarithm of detail over noise that makes one picture the better
    least_harm: float = 0.4  # by how much it must be worse to be rehearsed; a camera's exposure alone makes nearly that
    confidence_weight: float = 5.0  # what the frozen model's loss of confidence in the new light counts for beside that
    missing_detail: float = 1.5  # and what the share of the clear view's detail that is not found counts against it
    patience: int = 1000  # frames for which a clear view that cannot be found is waited for, at most
    radius: float = 1.5  # of a condition near the clear one, in spreads of the signature
    reach: float = 0.75  # how far a frame may be from a rehearsed condition, as a share of how far it is from clear

    # Rehearsal
    paired_share: float = 0.7  # of the shift that the first layer's statistics move by, before any step
    rehearsal_lr: float = 3.0  # in the first layer, times the option `lr`
    spares_late_layers: float = 2.5  # how much more steeply that falls with depth, where most could be forgotten
    slows: float = 1.0  # the share of the rate that is given up there
    rehearsal_pull: float = 0.008  # towards the frozen values, in each step; less in a longer course
    averaging: float = 0.2  # the share of the steps so far that the served values are an average of
    matches_features: bool = True  # where the model ends in a linear head, its input is what is matched
    smudges: bool = True  # lessons get more blur where the view has more
    hardens: bool = True  # lessons get more blur and another exposure at random
    stirs: bool = True  # and more noise over what moves
    mirrors: bool = True  # half of the lessons are mirrored, unless answers have places
    collages: float = 0.22  # the share of lessons with photographs in them, times that of classes never in view
    round_steps: int = 32  # in the first round; each further one doubles the steps so far
    most_steps: int = 128  # at 640 x 640. A smaller picture teaches and costs less, so it gets up to twice as many
    contrast_slack: float = 0.03  # how much worse a round may leave the model at telling held-out lessons apart
    least_progress: float = 0.05  # the share of the held-out loss that a round must remove to earn another

    # The gate on a fixed view
    least_confidence: float = 0.25  # of the frozen model on its surest clear frame; with less it has nothing to teach
    least_gain: float = 0.03  # in agreement on held-out lessons
    live_slack: float = 0.2  # how much less sure of real frames than the frozen model the rehearsed one may be

    # Varied frames
    movement: float = 1 / 8  # what a keyframe counts for if no cut led to it; a keyframe after a cut is one scene
    step_scenes: int = 32  # with fewer, a gradient step learns their content
    kept_share: float = 0.7  # of keyframes, the surest first, once there are enough
    least_diversity: float = 0.25  # of a batch's answers, for a step: 0 is one class, and 1 is all alike often
    learnt_share: float = 0.45  # of all frames, at most
    temperature: float = 1.4  # so that answers that are already sure still have something to teach
    balance: float = 0.8  # the share of a class's lead among recent answers that is taken off its logit in the loss
    most_lead: float = 4  # times a typical class's share of recent answers; any more is taken off in full
    pull: float = 0.005  # towards the frozen values, for each 16 frames
    inherited: float = 0.75  # of one condition's change of values, by the next
    undoes_contrast: bool = True  # at the first layer, in full
    least_variation: float = 0.2  # the share of the picture that movement is measured against, however much stays put
    confirming_scenes: int = 8  # before a change is reported, or taken back
    steady_motion: float = 0.45  # the share of frames in movement from which none is taken for a cut

    # The gate on varied frames, in nats of log confidence
    clean_divergence: float = 0.1  # of many clean scenes from stored statistics; half as much from measured ones
    scene_divergence: float = 0.45  # what the content of one scene may add
    plain_divergence: float = 0.15  # the excess from which a shift is beyond doubt
    clean_uncertainty: float = 0.25  # of the frozen model, until calibration or the stream shows otherwise
    least_margin: float = 0.1  # times one more than half the frozen model's uncertainty
    overturned: float = 0.45  # the share of the frozen model's confidence that content alone may overturn
    opening_scenes: int = 16  # until a stream has shown these, it is judged as one scene
    class_scenes: float = 3  # what a run of one class is worth, however long it is
    lost_classes: float = 1  # the weight of classes that the adapted model no longer gives
    regained_classes: float = 1  # and of those that only it gives
    least_changed: float = 0.3  # the share of answers that must change for any doubt to be allowed for; twice for all
    doubt_allowance: float = 0.4  # at most, for the frozen model's uncertainty beyond the usual
    trusted_allowance: float = 0.3  # once the frozen model's confidence has been overturned
