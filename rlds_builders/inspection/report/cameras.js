// An episode's cameras. Loading a frame is separate from showing it, so that frames and cursor update together.

import { createElement, createMutedText, createPathLabel, createTitleRow, formatNumber } from "./elements.js";

const MAX_CACHED_FRAMES = 32; // the size of each camera's `imageCache`

// `episode.getFrame(cameraIndex, step)` returns a frame's `url` and the `step` that it belongs to.
// `episode.findLoadError(url)`, if defined, returns the reason why a frame failed to load.
export function createCameraView({ path }, cameraIndex, episode) {
  const imageCache = new Map();
  const screen = createElement("div", { class: "screen" });
  const caption = createMutedText("");

  function loadImage(url) {
    if (!imageCache.has(url)) {
      const node = createElement("img", { alt: path, src: url });
      imageCache.set(url, node.decode().then(() => node, () => (imageCache.delete(url), null)));
      if (imageCache.size > MAX_CACHED_FRAMES) imageCache.delete(imageCache.keys().next().value);
    }
    return imageCache.get(url);
  }

  // Loads the frame of `step`, and returns a function that shows it synchronously.
  async function loadFrame(step) {
    const frame = episode.getFrame(cameraIndex, step);
    const node = await loadImage(frame.url);
    const error = node ? null : ((await episode.findLoadError?.(frame.url)) ?? "The browser cannot decode this frame.");
    return () => {
      screen.replaceChildren(node ?? createElement("p", { class: "error-message" }, error));
      caption.textContent = frame.step === step ? "" : `frame of step ${formatNumber(frame.step)}`;
    };
  }
  return { node: createElement("figure", {}, screen, createTitleRow(createPathLabel(path), caption)), loadFrame };
}
