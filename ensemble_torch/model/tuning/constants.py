"""Every number that the tuning does not find from the data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    refits: tuple[int, int] = (8, 4)
    """For each doubling of the rows. The second is an exact solver's, whose refits cost more."""
    most_members: int = 600
    """The default number of members grows with the arms, up to this."""
    log_gain: float = 5.0
    """It widens a head's default prior to suit log-odds, or a count's logarithm."""

    # Scales.
    company: float = 32.0
    """Of n values, only the log n most extreme at each end can be clipped, with this for the
    logarithm's base. So one wild value does no harm, and the bias vanishes as the rows grow."""
    margin: float = 0.5
    """Clipping starts this share of the other values' range beyond it, where a tail seldom goes."""
    code_distance: float = 30.0
    """An input this many ranges from all the others is a code such as 99999, even if it repeats."""
    code_share: float = 0.1
    """A value that fills more of its column than this is never a code."""
    deviations: float = 3.0
    """One unit of output, in deviations of the rewards. The heads' default priors suit it."""
    negligible: float = 0.01
    """With forgetting, a row is dropped at this weight, so that not even a huge one lingers."""

    # Noise.
    recency: float = 2.0
    """Of n errors, the i-th weighs (i / n) to this power, as early errors are a worse model's."""
    first_rows: float = 16.0
    """Until about this many rows, the noise is guessed to be all of the rewards' variation, an
    arm's noise to be that of all arms, and an arm's lead to be luck."""
    beyond_luck: float = 16.0
    """An arm whose squared errors are this many times the pool's is believed twice as soon."""
    first_noise: float = 0.1
    """In units of output, until two rewards have differed."""
    quietest: float = 1e-3
    """The least noise, in units of output. It keeps the loss finite on exact rewards."""

    # Priors. The variances are multiples of the noise's.
    hidden_variances: tuple[float, ...] = (0.003, 0.03, 0.3, 3.0, 30.0)
    """The candidates for the hidden units, from next to no trust in them to nearly no shrinking."""
    evidence: float = 0.3
    """What a row counts for among the candidates. At its full ½, one would take all too soon."""
    first_variances: tuple[float, float] = (0.5, 0.2)
    """A guess, worth one weight, at how far arms differ in intercept and in each slope."""
    unexplained: float = 2.0
    """Times the arms' mean excess of noise: the room for effects that the inputs may yet show."""
    updates: int = 2
    """MacKay's updates at a refit, each of which goes on from the last."""

    # Networks.
    adds_features: bool = True
    """Whether an exact last layer may have features beyond the head's own, such as the inputs."""
    most_inputs: tuple[int, int] = (128, 48)
    """Wider inputs reach the last layer through their main directions. Its cost grows as the arms
    times their square, so their count is the first number over √arms, or at least the second."""
    network_noise: float = 0.55
    """The share of the noise that networks assume. They only find features, so may fit closely."""
    network_start: float = 0.4
    """Their anchors, as a share of a prior draw, so that the data shape the hidden units."""
    adam_rate: float = 0.003
    """The rate of whole members, which at the usual 0.01 learn the noise."""

    # Exploration.
    temperature: float = 0.7
    """Over the cube root of the parameters that an arm fits. Thompson sampling explores every
    uncertain direction, which is too much where there are many."""
    assumed_parameters: float = 12.0
    """For a solver that cannot count them."""
    neglect: float = 0.28
    """Times the log of a forecast's variance over the typical one, it is added to the temperature.
    So as the others are played more, an action that was unlucky is tried again."""
    doubt: float = 24.0
    """The weight of the rare large rewards that may yet come. It buys a few hundred plays for an
    action that has never paid, where the other pays one time in five."""
    headroom: float = 8.0
    """The most by which such a reward is thought to exceed those seen, in ranges of the rewards."""


AS_GIVEN = Constants(
    refits=(0, 0),
    most_members=0,
    log_gain=1.0,
    adds_features=False,
    network_start=1.0,
    adam_rate=0.01,
)
"""The paper's method, for a model whose noise or prior the user gave."""
