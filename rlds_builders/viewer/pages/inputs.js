// Tracks the pressed keyboard, gamepad and on-screen inputs. The input names match those in controls.py.

import { isTyping } from "../../inspection/report/elements.js";

const DEAD_ZONE = 0.15;
const PRESS_THRESHOLD = 0.5;
// The standard gamepad's buttons and axes, in order.
const BUTTONS = ["a", "b", "x", "y", "lb", "rb", "lt", "rt", "back", "start", "", "", "up", "down", "left", "right"];
const AXES = [
  ["stick_left", "stick_right"],
  ["stick_up", "stick_down"],
  ["stick2_left", "stick2_right"],
  ["stick2_up", "stick2_down"],
];

// Uses the physical key, so that the name is independent of Shift and of the keyboard layout.
const getKeyName = ({ code }) => code.replace(/^(Key|Digit|Numpad|Arrow)|(?<=Shift).*/g, "").toLowerCase();

function readGamepadInputs() {
  const strengths = new Map();
  // Browsers may omit `getGamepads` outside a secure context (loopback or HTTPS).
  for (const gamepad of navigator.getGamepads?.().filter(Boolean) ?? []) {
    gamepad.buttons.forEach(({ value }, index) => value && strengths.set(`pad_${BUTTONS[index]}`, Math.min(1, value)));
    gamepad.axes.slice(0, AXES.length).forEach((value, index) => {
      const strength = (Math.abs(value) - DEAD_ZONE) / (1 - DEAD_ZONE);
      if (strength > 0) strengths.set(AXES[index][Number(value > 0)], Math.min(1, strength));
    });
  }
  return strengths;
}

// Calls `onPress(name, isRepeat)` when a press completes one of `chords`, each of which is an array of input names.
export class InputTracker {
  #chords;
  #onPress;
  #pressedKeys = new Set();
  #gamepadStrengths = new Map();
  #tapStrengths = new Map(); // inputs pressed since the last step, so that a tap between two steps counts
  #pressOrder = new Set(); // the latest press is last
  #repeatableKeys = new Set();

  constructor(chords, onPress) {
    this.#chords = chords;
    this.#onPress = onPress;
    const names = new Set(chords.flat());
    addEventListener("keydown", (event) => {
      if (!names.has(getKeyName(event)) || isTyping(event) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      this.pressChord([getKeyName(event)], event.repeat);
    });
    addEventListener("keyup", (event) => this.releaseChord([getKeyName(event)]));
    addEventListener("blur", () => this.#pressedKeys.clear());
    this.#pollGamepads();
  }

  pressChord(chord, isRepeat = false) {
    for (const name of chord) {
      this.#pressedKeys.add(name);
      if (!isRepeat) this.#repeatableKeys.add(name);
    }
    if (this.#repeatableKeys.has(chord.at(-1))) this.#handlePress(chord.at(-1), isRepeat);
  }

  releaseChord(chord) {
    for (const name of chord) this.#pressedKeys.delete(name);
  }

  // Returns the input fields of one step's message.
  takeState() {
    const strengths = new Map([...this.#tapStrengths, ...this.#getStrengths()]);
    this.#tapStrengths.clear();
    const pressOrder = [...this.#pressOrder].filter((name) => strengths.has(name));
    return { held: Object.fromEntries(strengths), press_order: pressOrder };
  }

  // Drops the taps that no step has used, and ignores the auto-repeat of the keys that are down now.
  clearPendingPresses() {
    this.#tapStrengths.clear();
    this.#repeatableKeys.clear();
  }

  #getStrengths() {
    return new Map([...this.#gamepadStrengths, ...[...this.#pressedKeys].map((name) => [name, 1])]);
  }

  #handlePress(name, isRepeat) {
    const strengths = this.#getStrengths();
    const isPressed = (input) => strengths.get(input) >= PRESS_THRESHOLD;
    const completedChords = this.#chords.filter((chord) => chord.includes(name) && chord.every(isPressed));
    if (!completedChords.length) return;
    if (!isRepeat) {
      for (const input of completedChords.flat()) this.#tapStrengths.set(input, strengths.get(input));
      this.#pressOrder.delete(name);
      this.#pressOrder.add(name);
    }
    this.#onPress(name, isRepeat);
  }

  #pollGamepads() {
    const previousStrengths = this.#gamepadStrengths;
    this.#gamepadStrengths = readGamepadInputs();
    for (const [name, strength] of this.#gamepadStrengths) {
      const wasPressed = previousStrengths.get(name) >= PRESS_THRESHOLD;
      if (strength >= PRESS_THRESHOLD && !wasPressed) this.#handlePress(name, false);
    }
    requestAnimationFrame(() => this.#pollGamepads());
  }
}
