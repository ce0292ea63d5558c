"""One player's session in `play`: the messages that the page sends, and the reply to each."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import pydantic

from rlds_builders.configuration.marks_file import TagName
from rlds_builders.configuration.yaml_files import StrictModel
from rlds_builders.inspection.report.browser_images import encode_browser_image, to_data_url
from rlds_builders.inspection.value_formatting import to_json_value
from rlds_builders.viewer.input_bindings import Controls
from rlds_builders.viewer.playable_environments import Game

_TAG_ADAPTER = pydantic.TypeAdapter(TagName)


class PlayerMessage(StrictModel):
    do: Literal["join", "step", "restart", "tag", "keep", "discard", "undo"]
    player: Annotated[str, pydantic.Field(max_length=100)] = ""
    # `held`, `press_order` and `trigger` are the arguments of `Controls.select_action`.
    held: dict[str, Annotated[float, pydantic.Field(ge=0, le=1)]] = pydantic.Field(default_factory=dict)
    press_order: list[str] = pydantic.Field(default_factory=list)
    trigger: str | None = None
    tags: list[str] = pydantic.Field(default_factory=list)


class PlayerSession:
    """Applies one player's messages to `game`. A message that is invalid in the current state is ignored."""

    def __init__(self, game: Game, controls: Controls, get_next_seed: Callable[[], int]) -> None:
        self._game, self._controls, self._get_next_seed = game, controls, get_next_seed
        self._player: str | None = None
        self._return = 0.0
        self._tag_error = ""

    def handle_message(self, message: PlayerMessage) -> dict[str, Any] | None:
        """Apply `message` and return the reply. For a "tag" message, return None unless `_tag_error` changes."""
        game, previous_tag_error = self._game, self._tag_error
        if game.ending and message.do in ("tag", "keep"):
            self._set_tags(message.tags)
        if message.do == "tag":
            return None if self._tag_error == previous_tag_error else {"tag_error": self._tag_error}
        if self._player is None:
            self._player = message.player
            self._start_episode()
        elif message.do == "undo":
            game.undo_discard()
        elif game.ending:
            if message.do == "discard":
                game.discard_episode()
                self._start_episode()
            elif message.do == "keep" and not self._tag_error:
                game.keep_episode()
                self._start_episode()
        elif message.do == "restart" and game.writer.steps <= 1:
            game.writer.discard_episode()
            self._start_episode()
        elif message.do == "restart":
            game.truncate_episode()
        elif message.do == "step":
            action = self._controls.select_action(message.held, message.press_order, message.trigger)
            if action is not None:
                self._return += game.step(action)
        return {
            "frame": to_data_url(encode_browser_image(game.render_frame())),
            "step": game.writer.steps - 1,
            "return": to_json_value(self._return),
            "ending": game.ending and " and ".join(name for name, is_set in game.ending.items() if is_set),
            "kept": game.stored_count,
            "can_undo": game.can_undo,
            "tag_error": self._tag_error,
        }

    def _set_tags(self, tags: list[str]) -> None:
        """Apply the valid `tags` to the episode immediately, so that they are stored if the connection closes."""
        valid_tags, self._tag_error = [], ""
        for tag in tags:
            try:
                valid_tags.append(_TAG_ADAPTER.validate_python(tag))
            except pydantic.ValidationError as error:
                self._tag_error = f"Tags: {error.errors()[0]['msg'].removeprefix('Value error, ')}."
        self._game.set_tags(valid_tags)

    def _start_episode(self) -> None:
        self._game.reset(self._get_next_seed())
        self._game.writer.update_metadata({"player": self._player})
        self._return, self._tag_error = 0.0, ""
