// Controls that keep, reject and tag the highlighted episode. They show only marks that the server has confirmed.

import { createButton, createElement, createMutedText, replaceContent } from "../../inspection/report/elements.js";
import { replaceContentKeepingFocus } from "../../inspection/report/elements.js";
import { parseTags, requestJson } from "./requests.js";

const VERDICT_LABELS = { keep: "kept", reject: "rejected" };

const listTags = ({ tags = [], step_tags: stepTags = {} }) => [...tags, ...Object.keys(stepTags)];

// Returns an episode's `marks` as searchable text for the episode list.
export function formatMarksCell(marks) {
  return [VERDICT_LABELS[marks.verdict], ...new Set(listTags(marks)), marks.note].filter(Boolean).join(", ");
}

function createChip(label, onRemove, ...children) {
  const removeButton = createButton({ "aria-label": `Remove ${label}` }, onRemove, "×");
  return createElement("span", { class: "chip" }, children, removeButton);
}

export const parseMarks = (json) => new Map(Object.entries(json).map(([episode, marks]) => [Number(episode), marks]));

// `marks` maps episode numbers to their marks. Fires "change" with the numbers of the episodes whose marks changed.
export class MarksPanel extends EventTarget {
  #explorer;
  #marks;
  #pendingCount = 0;
  #queue = Promise.resolve();
  #noteDrafts = new Map(); // by episode: the unsaved `text`, and the `previousNote` that it is an edit of
  #failures = new Map(); // by episode and control: the `message`, and for a tag field the rejected `text`
  #verdictButtons = {
    keep: createButton({ class: "keep" }, () => this.#toggleVerdict("keep"), "Keep"),
    reject: createButton({ class: "reject" }, () => this.#toggleVerdict("reject"), "Reject"),
  };
  #episodeTagField = this.#createTagField("Tag the episode", () => undefined);
  #stepTagField = this.#createTagField("Tag this step", () => this.#explorer.player.step);
  #tagFields = [this.#episodeTagField, this.#stepTagField];
  #noteField = createElement("textarea", { rows: 1, placeholder: "Note", "aria-label": "Note" });
  #knownTags = createElement("datalist", { id: "known-tags" });
  #chips = createElement("div", { class: "chips" });
  #errorList = createElement("div", { class: "error-message", role: "alert" });

  constructor(explorer, marks) {
    super();
    this.#explorer = explorer;
    this.#marks = marks;
    const fields = [...Object.values(this.#verdictButtons), ...this.#tagFields, this.#noteField, this.#knownTags];
    this.nodes = [createElement("div", { class: "marking" }, fields), this.#chips, this.#errorList];
    this.#noteField.addEventListener("input", () => this.#saveNote());
    explorer.addEventListener("select", () => {
      for (const field of this.#tagFields) field.value = this.#getFailure(field)?.text ?? "";
      this.#drawMarks();
      this.#drawFailures();
    });
    addEventListener("focus", () => this.#enqueueTask(() => this.#reloadMarks()));
    const hasUnsavedEdits = () => this.#pendingCount > 0 || this.#noteDrafts.size > 0;
    addEventListener("beforeunload", (event) => hasUnsavedEdits() && event.preventDefault());
    explorer.bindKeys(document, {
      k: (event) => event.repeat || this.#toggleVerdict("keep"),
      x: (event) => event.repeat || this.#toggleVerdict("reject"),
      t: () => this.#episodeTagField.focus(),
      s: () => this.#stepTagField.focus(),
    });
  }

  // A promise that resolves when all queued requests have completed.
  get pendingSaves() {
    return this.#queue;
  }

  #enqueueTask(task) {
    this.#queue = this.#queue.then(task);
  }

  // Another tab or server may have changed the file. If this fails, the next save reports the cause.
  async #reloadMarks() {
    const storedMarks = await requestJson("marks").then(parseMarks, () => this.#marks);
    const episodes = new Set([...this.#marks.keys(), ...storedMarks.keys()]);
    this.#updateMarks([...episodes].map((episode) => [episode, storedMarks.get(episode) ?? {}]));
  }

  #updateMarks(entries) {
    const isChanged = ([episode, marks]) => JSON.stringify(marks) !== JSON.stringify(this.#marks.get(episode) ?? {});
    const changes = new Map(entries.filter(isChanged));
    if (!changes.size) return;
    changes.forEach((marks, episode) => this.#marks.set(episode, marks));
    if (changes.has(this.#explorer.episodeNumber)) this.#drawMarks();
    this.dispatchEvent(new CustomEvent("change", { detail: [...changes.keys()] }));
  }

  #getFailureKey(control, episode = this.#explorer.episodeNumber) {
    return `${episode} ${control.ariaLabel ?? control.className}`;
  }

  #getFailure(control, episode) {
    return this.#failures.get(this.#getFailureKey(control, episode));
  }

  #createTagField(label, getStep) {
    const field = createElement("input", { placeholder: label, "aria-label": label, list: "known-tags" });
    const submitTags = () => {
      const [text, episode, step] = [field.value, this.#explorer.episodeNumber, getStep()];
      field.value = "";
      this.#failures.delete(this.#getFailureKey(field));
      this.#drawFailures();
      if (!parseTags(text).length) return;
      const restoreText = (failure) => {
        failure.text = text;
        if (episode === this.#explorer.episodeNumber) field.value = [text, field.value].filter(Boolean).join(", ");
      };
      this.#saveEdit(field, () => ({ add_tags: parseTags(text), step }), { onFailure: restoreText });
    };
    field.addEventListener("focus", () => this.#explorer.player.pause());
    field.addEventListener("change", () => (submitTags(), field.blur()));
    field.addEventListener("keydown", (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      if (event.key === "Escape") field.value = "";
      submitTags(); // restored text fires no "change"
      field.blur();
    });
    return field;
  }

  #toggleVerdict(verdict) {
    this.#saveEdit(this.#verdictButtons.keep, (marks) => ({ verdict: marks.verdict === verdict ? null : verdict }));
  }

  #saveNote() {
    const episode = this.#explorer.episodeNumber;
    const draft = this.#noteDrafts.get(episode) ?? { previousNote: this.#marks.get(episode)?.note ?? "" };
    draft.text = this.#noteField.value;
    this.#noteDrafts.set(episode, draft);
    let sentText;
    const onSuccess = ({ note = "" }) => {
      // The server puts a note from another tab before this one.
      draft.text = note.slice(0, note.length - sentText.length) + draft.text;
      draft.previousNote = note;
      if (draft.text === note) this.#noteDrafts.delete(episode);
    };
    const buildEdit = () => ({ note: (sentText = draft.text), previous_note: draft.previousNote });
    this.#saveEdit(this.#noteField, buildEdit, { onSuccess });
  }

  // Requests are sent one at a time. `buildEdit` gets the episode's marks as they are when its request is sent.
  #saveEdit(control, buildEdit, { onSuccess, onFailure } = {}) {
    const episode = this.#explorer.episodeNumber;
    const failureKey = this.#getFailureKey(control);
    this.#pendingCount++;
    this.#enqueueTask(async () => {
      try {
        const edit = buildEdit(this.#marks.get(episode) ?? {});
        const marks = await requestJson(`episodes/${episode}/marks`, "PATCH", edit);
        if (!this.#failures.get(failureKey)?.text) this.#failures.delete(failureKey);
        onSuccess?.(marks);
        this.#updateMarks([[episode, marks]]);
      } catch ({ message }) {
        const failure = { episode, message };
        this.#failures.set(failureKey, failure);
        onFailure?.(failure);
      }
      this.#pendingCount--;
      this.#drawFailures();
    });
  }

  // A failure stays on screen until the same control is used again for that episode.
  #drawFailures() {
    const episodesByMessage = new Map();
    for (const { episode, message } of this.#failures.values()) {
      episodesByMessage.set(message, (episodesByMessage.get(message) ?? new Set()).add(episode));
    }
    const createLine = ([message, episodes]) =>
      createElement("p", {}, `Not saved for episode ${[...episodes].join(", ")}. ${message}`);
    replaceContent(this.#errorList, [...episodesByMessage].map(createLine));
    for (const field of this.#tagFields) field.ariaInvalid = Boolean(this.#getFailure(field));
  }

  #drawMarks() {
    const episode = this.#explorer.episodeNumber;
    const { verdict, tags = [], step_tags: stepTags = {}, note = "" } = this.#marks.get(episode) ?? {};
    for (const [name, control] of Object.entries(this.#verdictButtons)) control.ariaPressed = name === verdict;
    const noteText = this.#noteDrafts.get(episode)?.text ?? note;
    if (this.#noteField.value !== noteText) this.#noteField.value = noteText;
    const removeTag = (tag, step) => this.#saveEdit(this.#chips, () => ({ remove_tags: [tag], step }));
    const createStepChip = (tag, step) => {
      const label = createButton({}, () => this.#explorer.seekStep(step), tag, createMutedText(` step ${step}`));
      return createChip(`${tag} from step ${step}`, () => removeTag(tag, step), label);
    };
    replaceContentKeepingFocus(
      this.#chips,
      tags.map((tag) => createChip(tag, () => removeTag(tag), createElement("span", {}, tag))),
      Object.entries(stepTags).flatMap(([tag, steps]) => steps.map((step) => createStepChip(tag, step))),
    );
    const knownTags = new Set([...this.#marks.values()].flatMap(listTags));
    replaceContent(this.#knownTags, [...knownTags].map((tag) => new Option(tag)));
  }
}
