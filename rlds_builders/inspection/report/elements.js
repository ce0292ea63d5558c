// DOM construction and number formatting. Strings become text nodes, so data is never parsed as HTML.

export function createElement(tag, attributes, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

export function createSvgElement(tag, attributes, ...children) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function populateElement(node, attributes, children = []) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export function replaceContent(node, ...children) {
  node.replaceChildren();
  populateElement(node, {}, children);
}

// Like `replaceContent`, but focus inside `node` moves to the new button with the same label, or else to the first.
export function replaceContentKeepingFocus(node, ...children) {
  const getLabel = (control) => control.ariaLabel ?? control.textContent;
  const focusedElement = node.contains(document.activeElement) && document.activeElement;
  replaceContent(node, ...children);
  if (!focusedElement) return;
  const controls = [...node.querySelectorAll("button:enabled")];
  const matchingControl = controls.find((control) => getLabel(control) === getLabel(focusedElement));
  (matchingControl ?? controls[0])?.focus({ preventScroll: true });
}

export function createButton(attributes, onClick, ...children) {
  const node = createElement("button", { type: "button", ...attributes }, ...children);
  node.addEventListener("click", onClick);
  return node;
}

// Sets inline styles through the CSSOM, since the server's content security policy blocks `style` attributes.
export function setStyles(node, styles) {
  for (const [name, value] of Object.entries(styles)) node.style.setProperty(name, value);
  return node;
}

export const createMutedText = (text) => createElement("span", { class: "muted" }, text);
export const createPathLabel = (text) => createElement("span", { class: "path" }, text);
export const createTitleRow = (title, caption) => createElement("div", { class: "title" }, title, caption);
export const createCounter = (value, unit) =>
  createElement("span", { class: "fact" }, createElement("b", {}, value), unit);
export const createCard = (title, caption, ...children) =>
  createElement(
    "section",
    { class: "card" },
    createTitleRow(createElement("h2", {}, title), createMutedText(caption)),
    ...children,
  );

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
export const isTyping = (event) => event.target.matches("input:not([type=range]), textarea, select");

export function formatNumber(value, digits = 3) {
  if (value === null) return "–";
  if (!Number.isFinite(value)) return String(value);
  const magnitude = Math.abs(value);
  if (magnitude >= 1e15 || (magnitude > 0 && magnitude < 1e-3)) return value.toExponential(digits - 1);
  const roundedValue = magnitude >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits));
  return String(roundedValue).replace(/\d+/, (integerPart) => integerPart.replace(/\B(?=(\d{3})+$)/g, ","));
}

export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

// Returns the number of significant digits that distinguishes values between `low` and `high`.
export function computePrecision(low, high) {
  if (!(high > low)) return 4;
  const sharedDigits = Math.log10(Math.max(Math.abs(low), Math.abs(high)) / (high - low));
  return clamp(Math.floor(sharedDigits) + 3, 3, 15);
}

// Calls `handlers[event.key]` on a key press, unless the key is for a text field or is a browser shortcut.
// A handler for Space takes precedence over the focused button, which Enter still presses.
export function addKeyHandlers(target, handlers, isEnabled = () => true) {
  function findHandler(event) {
    if (!isEnabled() || isTyping(event) || event.ctrlKey || event.metaKey || event.altKey) return undefined;
    return handlers[event.key.length === 1 ? event.key.toLowerCase() : event.key];
  }
  target.addEventListener("keydown", (event) => {
    const handler = findHandler(event);
    if (!handler) return;
    event.preventDefault();
    handler(event);
  });
  target.addEventListener("keyup", (event) => findHandler(event) && event.preventDefault()); // Space clicks on keyup
}

// Returns the horizontal position of the pointer `event` in `node`, from 0 to 1.
export function getPointerFraction(node, event) {
  const box = node.getBoundingClientRect();
  return clamp((event.clientX - box.left) / box.width, 0, 1);
}
