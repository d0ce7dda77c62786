"""A *turn* is a run of calls of one model, with no other model's call between them.

Programs repeat their turns: encoder, denoiser, decoder, and again. So a model's last turn predicts its next.
"""


class ModelCalls:
    """A model's latest turn and the one before. Turns are numbered from 1."""

    turn = previous_turn = 0
    calls = previous_calls = 0  # in those turns


class CallHistory:
    def __init__(self) -> None:
        self._current = 0

    def has_turn(self, model: ModelCalls) -> bool:
        return 0 < model.turn == self._current

    def count_call(self, model: ModelCalls) -> None:
        if not self.has_turn(model):
            self._current += 1
            model.previous_turn, model.turn = model.turn, self._current
            model.previous_calls, model.calls = model.calls, 0
        model.calls += 1
