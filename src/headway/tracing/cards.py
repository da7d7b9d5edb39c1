"""The card that a trace plans for, and how a grid loads it."""

import heapq
from collections.abc import Callable, Sequence

import torch

from headway.runtime.card import A100, H100, RTX_3090, Card, card_of

CARDS = {"h100": H100, "a100": A100, "rtx3090": RTX_3090}
# More programs than this are not dealt out one by one.
MOST_DEALT = 2**18


def choose_card(card: str | Card | None, device: torch.device) -> Card:
    """The one named, or else the tensors' own GPU, or else an H100."""
    if card is None:
        return (card_of(device) if device.type == "cuda" else None) or H100
    if isinstance(card, Card):
        return card
    if str(card).lower() not in CARDS:
        raise ValueError(f"card must be one of {', '.join(CARDS)}, got {card!r}")
    return CARDS[card.lower()]


def describe_card(card: Card) -> str:
    name = next((name.upper() for name, known in CARDS.items() if known == card), f"sm_{card.arch}")
    return f"{name} ({card.sms} SMs)"


def balance(
    count: int, total: int, longest: int, costs: Callable[[range], Sequence[int]], sms: int, in_turn: bool = False
) -> float:
    """The mean SM's work over the busiest one's, when each of `count` programs goes to the SM that is free first.

    Programs that go `in_turn` do not wait to see which that is. For a very large grid this is Graham's lower bound.
    """
    if total == 0:
        return 1.0
    if count > MOST_DEALT:
        return total / (total + (sms - 1) * longest)
    each, loads = costs(range(count)), [0] * sms
    if in_turn:
        loads = [sum(each[sm::sms]) for sm in range(sms)]
    else:
        for cost in each:
            heapq.heapreplace(loads, loads[0] + cost)
    return total / (sms * max(loads))
