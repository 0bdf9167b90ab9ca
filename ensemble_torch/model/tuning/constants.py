"""Every number that the tuning does not find from the data."""

from dataclasses import dataclass

from ensemble_torch.exploration import Rule


@dataclass(frozen=True)
class Constants(Rule):
    """The fixed numbers with which a refit finds the settings, each with its reason.

    Those of the rule for exploring are in `Rule`.

    A *unit of output* is the unit in which the head sees the rewards, after they are standardised.
    """

    refits: tuple[int, int] = (8, 4)
    """The number of refits for each doubling of the rows, as (gradient solver, exact solver).

    An exact solver has fewer, since its refits cost more.
    """
    log_gain: float = 5.0
    """The factor that widens a head's default prior to suit log-odds, or a count's logarithm."""

    # Scales.
    clipping_base: float = 32.0
    """The base of the logarithm in the rule that only log n of n values can be clipped.

    These are the most extreme at each end. So one wild value does no harm, and the bias vanishes as
    the rows grow.
    """
    margin: float = 0.5
    """The gap between the other values' range and the clipping limits, as a share of that range.

    A tail seldom goes so far.
    """
    code_distance: float = 30.0
    """An input this many ranges from all the others is a code such as 99999, even if it repeats."""
    code_share: float = 0.1
    """A value that fills more of its column than this is never a code."""
    deviations: float = 3.0
    """The size of a unit of output, in deviations of the rewards. The default priors suit it."""
    negligible: float = 0.01
    """The weight at which forgetting drops a row, so that not even a huge value lingers."""

    # Noise.
    recency: float = 2.0
    """The power p in the weight (i / n)ᵖ of the i-th of n errors.

    Early errors count for less, since a worse model made them.
    """
    first_rows: float = 16.0
    """The number of rows that the first guesses at the noise are worth.

    Until about then, the noise is taken to be all of the rewards' variation, and an arm's noise to
    be that of all arms, with any excess put down to chance.
    """
    noisy_ratio: float = 16.0
    """The ratio of an arm's squared errors to the pooled ones at which its rows count double.

    Such an arm gets a noise of its own twice as soon.
    """
    chance_noise: float = 0.5
    """The excess of some rows' squared errors, as a share of σ², that is put down to chance.

    At ∞, all the rows of an arm have its σ.
    """
    large_error: float = 2.0
    """The error, in σ, beyond which a gradient solver perturbs a row by its own error."""
    first_noise: float = 0.1
    """The noise's deviation until two rewards have differed, in units of output."""
    least_noise: float = 1e-3
    """The least noise, in units of output. It keeps the loss finite on exact rewards."""

    # Priors. The variances are multiples of the noise's.
    hidden_variances: tuple[float, ...] = (0.003, 0.03, 0.3, 3.0, 30.0)
    """The candidates for the hidden units' prior variance, from heavy shrinkage to nearly none."""
    trial_weight: float = 0.12
    """The factor on rows × log(squared error) in a candidate's log weight.

    The Gaussian likelihood has ½, at which one candidate would take all the weight too soon. The
    errors are seldom Gaussian, and they say nothing of the actions that were not played.
    """
    first_variances: tuple[float, float] = (0.5, 0.2)
    """A first guess at the variance between arms, of the intercept and of each slope.

    It counts for as much as one fitted weight.
    """
    unexplained: float = 2.0
    """The factor on the arms' mean excess of noise, which is added to the slopes' prior variance.

    It allows for effects of the inputs that have yet to show.
    """
    standouts: float = 0.1
    """The expected number of a last layer's weights that lie far outside their group's prior."""
    updates: int = 2
    """The number of MacKay's updates at a refit, each of which goes on from the last."""

    # Networks.
    adds_features: bool = True
    """Whether an exact last layer may have features beyond the head's own, such as the inputs."""
    most_inputs: tuple[int, int] = (128, 48)
    """The limit on the inputs that reach the last layer, which is max(first / √arms, second).

    Wider inputs are projected on that many main directions, since the layer's cost grows as the
    arms times the square of its width.
    """
    network_noise: float = 0.75
    """The share of the noise's deviation that the networks under an exact last layer assume.

    They only find features, so they may fit closely.
    """
    network_start: float = 0.4
    """Those networks' anchors, as a share of a prior draw, so that the data shape the units."""
    batch_size: int = 128
    """The rows in a gradient solver's minibatch. With fewer, its noise hides the members' doubt."""

    # Exploration.
    assumed_parameters: float = 12.0
    """The effective number of parameters, under a solver that cannot count them."""


AS_GIVEN = Constants(
    refits=(0, 0),
    log_gain=1.0,
    adds_features=False,
    network_start=1.0,
    batch_size=32,
)
"""The constants that give the paper's method, for a model that keeps the user's units."""
