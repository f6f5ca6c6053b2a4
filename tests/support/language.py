"""The language of the trained checkpoints: a topic, then letters that each follow from it and the last two.

Targets know four topics, and drafters only A and B. C is A with a few rules changed, so its drafts are often
right and sometimes wrong. D has rules of its own, so its drafts are of no use.
"""

import random

TOPICS, DRAFTERS_TOPICS, LETTERS = "ABCD", "AB", "abcdefghij"
NOISE = 0.05  # the share of letters that break the rules
LONGEST = 160  # the models have seen no longer text


def _rules(rng):
    """Each last letter permutes the one before, so no two pairs lead to one pair, and loops are long."""
    orders = {(topic, last): rng.sample(LETTERS, len(LETTERS)) for topic in "ABD" for last in LETTERS}
    for last in LETTERS:
        order = orders["C", last] = list(orders["A", last])
        first, second = rng.sample(range(len(LETTERS)), 2)
        order[first], order[second] = order[second], order[first]
    return {
        (t, before, last): order[i] for (t, last), order in orders.items() for i, before in enumerate(LETTERS)
    }


NEXT = _rules(random.Random(0))


def continued(text, count, rng=None):
    """The text with `count` more letters. Only with `rng` do some break the rules."""
    for _ in range(count):
        noisy = rng and rng.random() < NOISE
        text += rng.choice(LETTERS) if noisy else NEXT[text[0], text[-2], text[-1]]
    return text


def sample(topics, length, rng):
    return continued(rng.choice(topics) + "".join(rng.choices(LETTERS, k=2)), length - 3, rng)
