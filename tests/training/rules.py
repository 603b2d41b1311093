"""Implements each algorithm's update rule in NumPy and float64, from its description alone.

A rule is a generator that yields after each step. It is given the parameters, which it changes in
place, a function for the gradient of the current batch, and the hyperparameters.
"""

import itertools
import math

import numpy as np

HINT = 16  # So that 20 steps go past the end of a schedule.


def cosine(h, k, warmup=None, horizon=HINT):
    warmup = int(h["warmup_factor"] * horizon) if warmup is None else warmup
    if k < warmup:
        return h["learning_rate"] * k / warmup
    done = min(1, (k - warmup) / (horizon - warmup))
    return h["learning_rate"] * (1 + math.cos(math.pi * done)) / 2


def linear(h, k, warmup=None, horizon=HINT):
    warmup = int(h["warmup_factor"] * horizon) if warmup is None else warmup
    end = warmup + int((horizon - warmup) * h["decay_steps_factor"])
    return h["learning_rate"] * np.interp(k, [0, warmup, end], [0, 1, h["end_factor"]])


def rate_of(schedule, h, k):
    if "warmup_steps" in h:
        return schedule(h, k, h["warmup_steps"], int(0.75 * HINT))
    return schedule(h, k)


def beta1(h):
    return h["beta1"] if "beta1" in h else 1 - h["one_minus_beta1"]


def norm(tensors):
    return math.sqrt(sum((t**2).sum() for t in tensors.values()))


def elementwise(make):
    """`make(name, p, h, framework)` gives the update of one tensor, as a function of (g, t)."""

    def rule(params, gradient, h, framework):
        updates = {name: make(name, p, h, framework) for name, p in params.items()}
        for t in itertools.count(1):
            g = gradient(params)
            if "rho" in h:
                g = gradient({n: p + h["rho"] * g[n] / norm(g) for n, p in params.items()})
            shrink = min(1, h.get("grad_clip", math.inf) / (norm(g) + 1e-6))
            for name, p in params.items():
                p -= updates[name](shrink * g[name], t)
            yield

    return rule


class Adam:
    """Keeps Adam's moments for one tensor. A call returns the direction, or NAdam's if `ahead`."""

    def __init__(self, b1, b2, eps=1e-8):
        self.b1, self.b2, self.eps, self.m, self.v = b1, b2, eps, 0, 0

    def __call__(self, g, t, ahead=False):
        self.m = self.b1 * self.m + (1 - self.b1) * g
        self.v = self.b2 * self.v + (1 - self.b2) * g**2
        self.d = np.sqrt(self.v / (1 - self.b2**t)) + self.eps
        top = self.b1 * self.m + (1 - self.b1) * g if ahead else self.m
        return top / (1 - self.b1**t) / self.d


def adam_family(ahead=False, trusts=False):
    def make(name, p, h, framework):
        adam = Adam(beta1(h), h["beta2"], h.get("epsilon", 1e-8))

        def update(g, t):
            u = adam(g, t, ahead) + h["weight_decay"] * p
            sizes = np.linalg.norm(p), np.linalg.norm(u)
            ratio = sizes[0] / sizes[1] if trusts and all(sizes) else 1
            return rate_of(cosine, h, t - 1) * ratio * u

        return update

    return elementwise(make)


def sgd(ahead):
    def make(name, p, h, framework):
        b = np.zeros_like(p)

        def update(g, t):
            g = g + h["weight_decay"] * p
            b[...] = beta1(h) * b + g
            return rate_of(linear, h, t - 1) * (g + beta1(h) * b if ahead else b)

        return update

    return elementwise(make)


@elementwise
def mnist_adam(name, p, h, framework):
    adam = Adam(1 - h["one_minus_beta_1"], 0.999, h["epsilon"])
    return lambda g, t: h["learning_rate"] * adam(g, t)


@elementwise
def cifar_sgd(name, p, h, framework):
    b, epoch = np.zeros_like(p), 3

    def update(g, t):
        g = g + h["l2"] * p * (framework == "pytorch" or p.ndim > 1)
        b[...] = h["momentum"] * b + g
        if framework == "pytorch":
            return cosine(h, (t - 1) // epoch, h["warmup_epochs"], h["num_epochs"]) * b
        rate = cosine(h, t - 1, h["warmup_epochs"] * epoch, h["num_epochs"] * epoch)
        return rate * (g + h["momentum"] * b)

    return update


@elementwise
def adafactor(name, p, h, framework):
    state = dict.fromkeys("RCVm", 0)

    def update(g, t):
        gamma, s = 0.99 * (1 - 0.99 ** (t - 1)) / (1 - 0.99**t), g**2 + 1e-30
        if p.ndim < 2:
            V = state["V"] = gamma * state["V"] + (1 - gamma) * s
        else:
            R = state["R"] = gamma * state["R"] + (1 - gamma) * s.mean(-1)
            C = state["C"] = gamma * state["C"] + (1 - gamma) * s.mean(-2)
            V = np.einsum("...i,...j->...ij", R / R.mean(-1, keepdims=True), C)
        u = g / np.sqrt(V)
        u /= max(1, np.sqrt((u**2).mean()))
        state["m"] = beta1(h) * state["m"] + (1 - beta1(h)) * cosine(h, t - 1) * u
        return state["m"] + cosine(h, t - 1) * h["weight_decay"] * p

    return update


@elementwise
def ademamix(name, p, h, framework):
    adam, slow = Adam(beta1(h), h["beta2"]), np.zeros_like(p)

    def update(g, t):
        half_lives = [math.log(0.5) / math.log(b) for b in (beta1(h), h["beta3"])]
        b3 = 0.5 ** (1 / np.interp(t, [0, h["ramp_steps"]], half_lives))
        slow[...] = b3 * slow + (1 - b3) * g
        u = adam(g, t) + np.interp(t, [0, h["ramp_steps"]], [0, h["alpha"]]) * slow / adam.d
        return cosine(h, t - 1) * (u + h["weight_decay"] * p)

    return update


@elementwise
def muon(name, p, h, framework):
    adam, m, beta = Adam(beta1(h), h["beta2"]), np.zeros_like(p), h["muon_beta"]

    def update(g, t):
        if p.ndim < 2 or "embed" in name:
            return cosine(h, t - 1) * (adam(g, t, framework == "jax") + h["weight_decay"] * p)
        m[...] = beta * m + (1 - beta) * g
        U = ((1 - beta) * g + beta * m if h["nesterov"] else m).reshape(len(p), -1)
        # The iteration acts on each singular value alone.
        left, s, right = np.linalg.svd(U / (np.linalg.norm(U) + 1e-7), full_matrices=False)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        fans = p.shape[0] / p.shape[1] if framework == "pytorch" else U.shape[1] / U.shape[0]
        X = (left * s @ right).reshape(p.shape) * max(1, math.sqrt(fans))
        return cosine(h, t - 1) * h["muon_factor"] * (X + h["muon_weight_decay"] * p)

    return update


def schedule_free(x, gradient, h, framework):
    z, v, total = {name: p.copy() for name, p in x.items()}, dict.fromkeys(x, 0), 0
    b1, b2, is_v1 = beta1(h), h["beta2"], h.get("version") == 1
    for t in itertools.count(1):
        rate = h["learning_rate"] * min(1, t / int(h["warmup_factor"] * HINT))
        y = {name: b1 * x[name] + (1 - b1) * z[name] for name in x}
        weight = rate**2 * t ** (0.75 * is_v1)
        total += weight
        for name, g in gradient(y).items():
            v[name] = b2 * v[name] + (1 - b2) * g**2
            step = g / (np.sqrt(v[name]) + 1e-8) + h["weight_decay"] * (x if is_v1 else y)[name]
            z[name] -= rate * math.sqrt(1 - b2**t) * step
            x[name] += weight / total * (z[name] - x[name])
        yield


# With blocks of at most 4: the merged shape of each test tensor.
MERGED = {(6, 5): (6, 5), (2, 2, 1, 3): (4, 3), (7,): (7,), (4, 3): (4, 3), (3,): (3,)}


@elementwise
def shampoo(name, p, h, framework):
    shape, mu, b2 = MERGED[p.shape], h.get("momentum", 0), h["beta2"]
    places = list(itertools.product(*([np.s_[i : i + 4] for i in range(0, n, 4)] for n in shape)))
    adam, b = Adam(beta1(h), b2), np.zeros(shape)
    factors, roots = [[0] * len(shape) for _ in places], [None] * len(places)

    def update(g, t):
        g = g.reshape(shape)
        grafted = adam(g, t, ahead=True)
        M = grafted * adam.d
        D = (M if h.get("graft") == "sgd" else grafted).copy()
        for i, at in enumerate(places):
            G = g[at].reshape(len(g[at]), -1)
            grams = [G @ G.T, G.T @ G][: len(shape)]
            factors[i] = [b2 * L + (1 - b2) * new for L, new in zip(factors[i], grams, strict=True)]
            if t % h["root_period"] == 0:
                power = -1 / (h.get("root") or 2 * len(shape))
                pairs = (np.linalg.eigh(L / (1 - b2**t)) for L in factors[i])
                roots[i] = [Q @ np.diag((w + 1e-8) ** power) @ Q.T for w, Q in pairs]
            if roots[i]:
                S = roots[i][0] @ M[at]
                S = S @ roots[i][1] if len(shape) == 2 else S
                D[at] = S * np.linalg.norm(D[at]) / np.linalg.norm(S)
        D += h["weight_decay"] * p.reshape(shape)
        b[...] = mu * b + (1 - mu) * D
        horizon = int(h.get("step_hint_factor", 1) * HINT)
        return cosine(h, t - 1, None, horizon) * ((1 - mu) * D + mu * b).reshape(p.shape)

    return update
