"""A *turn* is a run of calls of one model, with no other model's call between them.

Programs repeat their turns: encoder, denoiser, decoder, and again. So a model's last turn foretells its next.
"""

from __future__ import annotations


class Player:
    """A model's latest turn and the one before. Turns are numbered from 1."""

    turn = previous_turn = 0
    calls = previous_calls = 0  # in those turns


class Turns:
    def __init__(self) -> None:
        self._current = 0

    def has_turn(self, player: Player) -> bool:
        return 0 < player.turn == self._current

    def count_call(self, player: Player) -> None:
        if not self.has_turn(player):
            self._current += 1
            player.previous_turn, player.turn = player.turn, self._current
            player.previous_calls, player.calls = player.calls, 0
        player.calls += 1
