// One player's game. The page runs the step timer, and requests a step only after the previous frame has arrived.

import { createButton, createCounter, createElement, createMutedText } from "../../inspection/report/elements.js";
import { formatNumber, isTyping, populateElement, replaceContent } from "../../inspection/report/elements.js";
import { InputTracker } from "./inputs.js";
import { parseTags } from "./requests.js";

const ARROWS = { left: "←", right: "→", up: "↑", down: "↓" };
const GAMEPAD_COMMANDS = ["pad_start", "pad_back"];

const isGamepadInput = (name) => name.includes("_");

export class GameView {
  #socket;
  #rate;
  #inputs;
  #pendingReplyCount = 0;
  #hasEnded = false;
  #isPaused = false;
  #canUndo = false;
  #isActive = false; // from the first frame until the connection closes
  #timer = null; // the timer of the next step, at a fixed rate
  #nextStepTime = 0;

  #counts = createElement("div", { class: "counts" });
  #frame = createElement("img", { alt: "The environment" });
  #status = createElement("p", { role: "status" }, "Starting the environment…");
  #errorMessage = createElement("p", { class: "error-message", role: "alert" });
  // Every control is always shown, and is disabled while it does not apply, so that none moves under the pointer.
  #pauseButton = createButton({}, () => this.#setPaused(!this.#isPaused), "Pause");
  #restartButton = createButton({}, () => this.#restartEpisode(), "Restart");
  #undoButton = createButton({}, () => this.#undoDiscard(), "Undo discard");
  #tagsField = createElement("input", { placeholder: "Tags, with commas", "aria-label": "Tags", autocomplete: "off" });
  #keepButton = createButton({ class: "primary" }, () => this.#keepEpisode(), "Keep");
  #discardButton = createButton({}, () => this.#discardEpisode(), "Discard");

  constructor(socket, { name, rate, bindings }, player) {
    this.#socket = socket;
    this.#rate = rate;
    const chords = [...bindings.map((binding) => binding.inputs), ...GAMEPAD_COMMANDS.map((input) => [input])];
    this.#inputs = new InputTracker(chords, (input, isRepeat) => this.#handlePress(input, isRepeat));
    const rateText = rate ? `${formatNumber(rate)} steps per second.` : "One step per key press.";
    const help = createMutedText(`${rateText} Esc pauses, and Backspace restarts.`);
    const screen = createElement("div", { class: "screen" }, this.#frame, this.#errorMessage);
    const commands = createElement(
      "div",
      { class: "commands" },
      [this.#pauseButton, this.#restartButton, this.#undoButton],
      [this.#tagsField, this.#keepButton, this.#discardButton],
    );
    this.nodes = [
      createElement("header", {}, createElement("h1", {}, name), this.#counts),
      createElement("section", { class: "card" }, screen, this.#status, commands),
      createElement("section", { class: "card" }, this.#createLegend(bindings), help),
    ];
    this.#updateControls();
    // The server needs the tags before Keep, because it also stores the episode when the connection closes.
    this.#tagsField.addEventListener("input", () => {
      this.#sendMessage({ do: "tag", tags: parseTags(this.#tagsField.value) });
    });
    socket.addEventListener("message", ({ data }) => this.#handleReply(JSON.parse(data)));
    socket.addEventListener("close", () => this.#handleClose());
    addEventListener("keydown", (event) => event.repeat || this.#handleShortcut(event));
    addEventListener("blur", () => this.#timer && this.#setPaused(true));
    this.#sendMessage({ do: "join", player });
  }

  // Returns one button per action. Holding it is equivalent to holding its key.
  #createLegend(bindings) {
    const actionButtons = [...Map.groupBy(bindings, (binding) => binding.action)].map(([action, actionBindings]) => {
      const chords = actionBindings.map((binding) => binding.inputs);
      const keyboardChords = chords.filter((chord) => !chord.some(isGamepadInput));
      const createLabel = (chord) => createElement("kbd", {}, chord.map((input) => ARROWS[input] ?? input).join(" + "));
      const title = chords.map((chord) => chord.join(" + ")).join(", ");
      const labels = (keyboardChords.length ? keyboardChords : chords).map(createLabel);
      const node = createElement("button", { title, tabindex: -1 }, labels, createMutedText(`action ${action}`));
      node.addEventListener("pointerdown", () => this.#inputs.pressChord(chords[0]));
      for (const eventType of ["pointerup", "pointerleave"]) {
        node.addEventListener(eventType, () => this.#inputs.releaseChord(chords[0]));
      }
      return node;
    });
    return createElement("div", { class: "choices pad" }, actionButtons);
  }

  #handleShortcut(event) {
    if (event.key === "Escape") this.#setPaused(!this.#isPaused);
    else if (event.key === "Backspace" && !this.#hasEnded) this.#restartEpisode();
    else if (event.key === "Delete" && this.#hasEnded && event.target !== this.#tagsField) this.#discardEpisode();
    else if (event.key === "Enter" && this.#hasEnded && !event.target.matches(".commands button")) this.#keepEpisode();
    else if (event.key === "z" && (event.ctrlKey || event.metaKey) && !isTyping(event)) this.#undoDiscard();
  }

  #handlePress(input, isRepeat) {
    if (input === "pad_start") return this.#hasEnded ? this.#keepEpisode() : this.#setPaused(!this.#isPaused);
    if (input === "pad_back") return this.#hasEnded ? this.#discardEpisode() : this.#restartEpisode();
    if (this.#timer) return;
    const inputState = this.#inputs.takeState();
    // Auto-repeat events must not queue up steps or start the timer.
    if (!this.#isActive || this.#hasEnded || this.#isPaused) return;
    if (isRepeat && (this.#pendingReplyCount || this.#rate)) return;
    this.#sendMessage({ do: "step", ...inputState, trigger: input });
    if (this.#rate) this.#startTimer();
  }

  #startTimer() {
    const period = 1000 / this.#rate;
    this.#nextStepTime = performance.now();
    const scheduleTick = () => {
      this.#nextStepTime = Math.max(this.#nextStepTime + period, performance.now());
      this.#timer = setTimeout(handleTick, this.#nextStepTime - performance.now());
    };
    const handleTick = () => {
      if (this.#pendingReplyCount) return (this.#timer = setTimeout(handleTick, 1));
      this.#sendMessage({ do: "step", ...this.#inputs.takeState() });
      scheduleTick();
    };
    scheduleTick();
  }

  #stopTimer() {
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#inputs.clearPendingPresses();
  }

  #setPaused(isPaused) {
    if (this.#hasEnded || !this.#isActive) return;
    this.#isPaused = isPaused;
    this.#stopTimer();
    if (this.#rate && !isPaused) this.#startTimer();
    this.#updateControls();
    this.#status.textContent = isPaused ? "Paused." : "";
  }

  #restartEpisode() {
    this.#setPaused(false);
    this.#stopTimer();
    this.#sendMessage({ do: "restart" });
  }

  #keepEpisode() {
    this.#sendMessage({ do: "keep", tags: parseTags(this.#tagsField.value) });
  }

  #discardEpisode() {
    this.#sendMessage({ do: "discard" });
  }

  #undoDiscard() {
    if (!this.#canUndo) return;
    this.#sendMessage({ do: "undo" });
    this.#undoButton.blur();
  }

  #sendMessage(message) {
    if (this.#socket.readyState !== WebSocket.OPEN) return;
    if (message.do !== "tag") this.#pendingReplyCount++;
    this.#socket.send(JSON.stringify(message));
  }

  #handleReply(reply) {
    const { fault: error, tag_error: tagError, frame, step, ending, can_undo: canUndo } = reply;
    this.#errorMessage.textContent = error || tagError;
    if (error || frame) this.#pendingReplyCount--;
    if (!frame) return;
    populateElement(this.#frame, { src: frame });
    replaceContent(
      this.#counts,
      createCounter(formatNumber(step), "steps"),
      createCounter(formatNumber(reply.return, 4), "return"),
      createCounter(formatNumber(reply.kept), "kept"),
    );
    if (Boolean(ending) !== this.#hasEnded) {
      this.#stopTimer();
      this.#tagsField.value = "";
      document.activeElement.blur();
    }
    [this.#isActive, this.#hasEnded, this.#canUndo] = [true, Boolean(ending), canUndo];
    if (ending) this.#isPaused = false;
    this.#updateControls();
    const prompt = this.#isPaused ? "Paused." : step ? "" : "Press a key to begin.";
    this.#status.textContent = ending ? `The episode is ${ending}. Enter keeps it, and Delete discards it.` : prompt;
  }

  #updateControls() {
    this.#pauseButton.textContent = this.#isPaused ? "Resume" : "Pause";
    for (const control of [this.#pauseButton, this.#restartButton]) {
      control.disabled = !this.#isActive || this.#hasEnded;
    }
    for (const control of [this.#tagsField, this.#keepButton, this.#discardButton]) {
      control.disabled = !this.#isActive || !this.#hasEnded;
    }
    this.#undoButton.disabled = !this.#isActive || !this.#canUndo;
  }

  #handleClose() {
    this.#stopTimer();
    this.#isActive = false;
    this.#updateControls();
    this.#status.textContent = "The connection has closed. Reload the page to continue.";
  }
}
