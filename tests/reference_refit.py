"""The default's refit in plain NumPy, from top to bottom. It shares no code with the package.

It keeps every row, and writes the model out as one large regression with explicit inverses. What it
does not state is how the networks are trained, so it is given their hidden units. It leaves out the
rule for codes such as 99999, the main directions of wide inputs, and the rows' own noise, which
changes only the members' spread.
"""

from types import SimpleNamespace

import numpy as np

HIDDEN_VARIANCES = np.array([0.003, 0.03, 0.3, 3, 30])


class Reference:
    def __init__(self, features, arms, forgetting=0.0):
        self.arms, self.keep = arms, 1 - forgetting
        self.x, self.arm, self.reward = np.empty((0, features)), np.empty(0, int), np.empty(0)
        self.errors, self.scored, self.trials = np.zeros(arms), np.zeros(arms), np.zeros(5)
        self.plays, self.own, self.shared = np.zeros(arms), np.full(2, 1 / 9), np.full(2, 1 / 9)
        self.low, self.high = np.full(arms, np.inf), np.full(arms, -np.inf)
        self.last, self.surprise = None, 0

    def refit(self, x, arm, reward, hidden=None):
        """Takes the rows since the last refit.

        `hidden` maps scaled inputs to the (networks, rows, units) hidden layers of the moment.
        """
        self.x, self.arm = np.r_[self.x, x], np.r_[self.arm, arm]
        self.reward = np.r_[self.reward, reward]
        weight = self.keep ** np.arange(len(self.x))[::-1]
        live = weight > 0.01

        # 1. The scales, from all the rows that are remembered.
        columns = [scale_of(column[live], weight[live]) for column in self.x.T]
        low, high, centre, deviation, _ = scale_of(self.reward[live], weight[live])
        unit = 3 * deviation or 1

        def features(x, are_rows=True):
            """(networks, rows, width): the hidden units, the scaled inputs and 1."""
            lows, highs, centres, _, gains = np.transpose(columns)
            z = ((x.clip(lows, highs) if are_rows else x) - centres) * gains
            z = np.where(gains == 0, np.sign(x - centres), z)  # It has never varied.
            units = hidden(z) if hidden else np.empty((1, len(x), 0))
            return np.stack([np.c_[own, z, np.ones(len(x))] for own in units])

        # 2. The last refit's errors on the new rows give the noise, and the trust in the networks.
        count, earlier = np.bincount(arm, minlength=self.arms), self.keep ** len(x) * self.plays
        fade = (earlier.sum() / (earlier.sum() + len(x))) ** 2
        errors, trials, surprises = self.measure(x, arm, reward.clip(low, high), low, high, centre)
        self.plays, self.scored = earlier + count, fade * self.scored + count
        errors = fade * self.errors + np.bincount(arm, errors, self.arms).clip(0)
        self.errors = np.minimum(errors, self.scored * (high - low) ** 2)
        self.trials = np.minimum(fade * self.trials + trials, self.scored.sum() * (high - low) ** 2)

        guess = min(1, 16 / self.plays.sum()) ** 2
        pooled = (self.errors.sum() + guess * deviation**2) / (self.scored.sum() + guess)
        pooled = max(pooled, (0.003 * deviation) ** 2)
        alone = self.errors / self.scored.clip(1e-300)
        seen = self.plays * (1 + (alone / max(pooled, 1e-300) / 16) ** 2)
        belief = seen / (seen + 16)
        noise = pooled + belief * (alone - pooled).clip(0)
        self.noise_std = pooled**0.5
        pooled, noise = (v / unit**2 if deviation else 0 * v + 0.01 for v in (pooled, noise))
        evidence = -0.12 * self.scored.sum() * np.log(self.trials.clip(1e-300))
        trust = np.average(HIDDEN_VARIANCES, weights=np.exp(evidence - evidence.max()))

        # 3. One regression for each network, on centred features. An arm's weights are the shared
        # ones, which come first, plus its own.
        weight, target = weight * live, (self.reward.clip(low, high) - centre) / unit
        phi = features(self.x)
        means = np.average(phi, 1, weight)[:, None] * (np.arange(phi.shape[2]) < phi.shape[2] - 1)
        group = np.r_[[2] * (phi.shape[2] - len(columns) - 1), [1] * len(columns), 0].astype(int)
        sizes = [
            np.bincount(group, np.average(p**2, 0, weight), 3).clip(0.003) for p in phi - means
        ]

        def blocks(centred, arm):
            has = np.c_[np.ones(len(arm)), np.eye(self.arms)[arm]]
            return (has[:, :, None] * centred[:, None]).reshape(len(arm), -1)

        def solve(network, trust):
            own, shared = (
                np.r_[v, trust * pooled] / sizes[network] for v in (self.own, self.shared)
            )
            prior = np.r_[shared[group], np.tile(own[group], self.arms)] + standouts
            design = blocks(phi[network] - means[network], self.arm)
            weighted = design.T * weight / noise[self.arm]
            cov = np.linalg.inv(weighted @ design + np.diag(1 / prior))
            return cov @ weighted @ target, cov, prior

        # 4. MacKay's update of the intercepts' and the inputs' variances, with no hidden units.
        standouts = 0
        for _ in range(2):
            theta, cov, prior = solve(0, 1e-12)
            squares = (theta**2).reshape(self.arms + 1, -1)
            learned = (1 - np.diag(cov) / prior).clip(0).reshape(self.arms + 1, -1)
            self.shared, self.own = (
                ((sizes[0] * np.bincount(group, squares[part].sum(0), 3))[:2] + first)
                / (np.bincount(group, learned[part].sum(0), 3)[:2] + 1)
                for part, first in [
                    (slice(1), 1 / 9),
                    (slice(1, None), pooled * sizes[0][:2] * [0.5, 0.2]),
                ]
            )
        # A weight that its group's variance cannot explain probably has one of its own.
        is_input, share = np.tile(group < 2, self.arms + 1), learned.ravel().clip(1e-12, 1 - 1e-12)
        z2, rows = (theta**2 / prior / share).clip(1), (pooled / prior / (1 / share - 1)).clip(1)
        varied = (self.arms + 1) * ((group < 2) & (np.abs(phi - means)[0].max(0) > 1e-3)).sum()
        odds = 0.1 / varied * (1 + (z2 - 1) / rows) ** (rows / 2) / z2**0.5
        standouts = is_input * (1 - 1 / (1 + odds)) * (prior * (z2 - 1) / share).clip(max=1 / 9)
        self.own[1] += 2 * np.mean((noise - pooled) ** 2 / noise)  # It may be the inputs' effect.

        # 5. What exploring goes by: the parameters, the rewards' range, and the surprises so far.
        _, cov, prior = solve(0, trust)
        given_shared = np.linalg.inv(np.linalg.inv(cov)[len(group) :, len(group) :])
        learned = (1 - np.diag(given_shared) / prior[len(group) :]).reshape(self.arms, -1).sum(1)
        self.temperature = 0.7 * max(1, np.average(learned, 0, self.plays)) ** (-1 / 3)
        self.parameters, self.noise = max(1, learned.sum()), noise * unit**2
        tame = reward == reward.clip(low, high)
        self.low[self.low < low], self.high[self.high > high] = np.inf, -np.inf
        np.minimum.at(self.low, arm[tame], reward[tame])
        np.maximum.at(self.high, arm[tame], reward[tame])
        self.surprise += surprises[tame].sum() / (self.high.max() - self.low.min() or 1) ** 2
        self.remembered = self.reward[live], weight[live]

        # 6. The posteriors. Each member is a draw from that of its network.
        self.last = SimpleNamespace(
            design=lambda x, arm, *how: [blocks(each, arm) for each in features(x, *how) - means],
            posteriors=[solve(network, trust)[:2] for network in range(len(phi))],
            trials=[solve(0, variance)[0] for variance in HIDDEN_VARIANCES] if hidden else [],
            to_reward=lambda output: centre + unit * output * bool(deviation),
            to_output=lambda reward: (reward.clip(low, high) - centre) / unit,
            has_unit=bool(deviation),
            noise=noise,
            unit=unit,
        )

    def measure(self, x, arm, reward, low, high, mean):
        """Each row's error before these rows were learned, times its error after, and squared."""
        if (last := self.last) is None:
            return (reward - reward.mean()) ** 2, 0, np.zeros(len(x))

        def misses(output):
            return reward - last.to_reward(output).clip(low, high)

        before, after, width = [], [], len(last.posteriors[0][0]) // (self.arms + 1)
        target = last.to_output(self.reward[-len(x) :])
        for design, (theta, cov) in zip(last.design(x, arm), last.posteriors, strict=True):
            # Between refits the shared weights stand still, and each arm learns its own.
            given_shared = np.linalg.inv(np.linalg.inv(cov)[width:, width:])
            kernel = design[:, width:] @ given_shared @ design[:, width:].T
            output = design @ theta
            moved = kernel @ np.linalg.solve(kernel + np.diag(last.noise[arm]), target - output)
            before.append(misses(output))
            after.append(misses(output + moved) if last.has_unit else reward - mean)
        trials = [(misses(last.design(x, arm)[0] @ theta) ** 2).sum() for theta in last.trials]
        before, after = np.mean(before, 0), np.mean(after, 0)
        return before * after, np.array(trials or 0), before**2

    def scores(self, members):
        """What `act` goes by, for the (members, arms) predictions."""
        (rewards, weight), least, most = self.remembered, self.low.min(), self.high.max()
        usual = np.average(rewards.clip(least, most), weights=weight)
        headroom = 8 * (most - least)
        ceiling = most + headroom / max(1, self.surprise) ** 1.5
        ceiling = max(ceiling, min(rewards.max(), most + headroom))
        suspects = self.high <= usual
        times = np.bincount(np.unique(rewards, return_inverse=True)[1], weight)
        repeats = (times - 1).clip(0).sum() / weight.sum()
        suspicion = suspects * max(repeats, max(1, suspects.sum()) ** -0.5)
        prize = suspicion * (usual - least) * (ceiling - usual)

        mean, rows = members.mean(0), self.noise / members.var(0)
        neglect = np.log(self.plays.sum() / self.parameters / rows).clip(0)
        above_its_least = np.nan_to_num(abs(mean - self.low), posinf=0)
        unseen = np.exp(-rows * above_its_least / (ceiling - least))
        doubt = (24 * prize * unseen * neglect / self.parameters / self.noise) ** 0.5
        hopeful = np.maximum(np.hypot(self.temperature, 0.35 * neglect), doubt)
        narrowed = mean + self.temperature * (members - mean)
        lift = (hopeful - self.temperature) * (members - mean).clip(0)
        room = (ceiling - narrowed).clip(1e-100)
        return narrowed + lift * room / (lift + room)

    def predict(self, x, arm):
        """Each network's (networks, rows) means and (networks, rows, rows) covariances."""
        pairs = list(zip(self.last.design(x, arm, False), self.last.posteriors, strict=True))
        means = [self.last.to_reward(design @ theta) for design, (theta, _) in pairs]
        return np.array(means), self.last.unit**2 * np.array([d @ c @ d.T for d, (_, c) in pairs])


def scale_of(values, weight):
    """A column's clipping limits, its mean and deviation when clipped, and its gain as an input."""
    lone, ordered = int(np.log(len(values)) / np.log(32) + 1e-9), np.sort(values)
    low, high = ordered[[lone, -1 - lone]]
    low, high = (low, high) if low < high else ordered[[0, -1]]
    low, high = low - (high - low) / 2, high + (high - low) / 2
    clipped = values.clip(low, high)
    mean = np.average(clipped, weights=weight).clip(low, high)
    deviation = np.average((clipped - mean) ** 2, weights=weight) ** 0.5 * (low < high)
    spread = np.ptp(clipped) if len(set(values)) == 2 else deviation
    return low, high, mean, deviation, 1 / spread if spread else 0
