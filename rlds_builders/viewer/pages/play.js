// The entry point of `play`: asks for the player's name, and opens the WebSocket.

import { createElement, createMutedText, replaceContent } from "../../inspection/report/elements.js";
import { GameView } from "./game.js";

const main = document.querySelector("main");
const nameField = createElement("input", {
  required: "",
  maxlength: 100,
  placeholder: "Your name",
  "aria-label": "Your name",
});
const startButton = createElement("button", { class: "primary" }, "Start");
const errorMessage = createElement("p", { class: "error-message", role: "alert" });
const form = createElement(
  "form",
  { class: "card" },
  createElement("h1", {}, "Play and record"),
  createElement("div", { class: "choices" }, nameField, startButton),
  createMutedText("Your name is stored with each episode that you play."),
  errorMessage,
);

function joinGame(socket, setup) {
  if (setup.fault) return (errorMessage.textContent = setup.fault);
  document.title = setup.name;
  replaceContent(main, new GameView(socket, setup, nameField.value.trim()).nodes);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  startButton.disabled = true;
  const socket = new WebSocket(new URL("game", location.href).href.replace(/^http/, "ws"));
  socket.addEventListener("message", ({ data }) => joinGame(socket, JSON.parse(data)), { once: true });
  socket.addEventListener("close", () => {
    errorMessage.textContent ||= "The server is not responding.";
    startButton.disabled = false;
  });
});
replaceContent(main, form);
nameField.focus();
