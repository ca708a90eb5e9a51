// Attached images, which are data URLs.

import { fill, h, iconButton } from "../dom.js";

export const imageView = (src) => h("img", { src, alt: "Attached image" });

/** Creates the thumbnails of a draft's images. `change` gets the images that are left when one is removed. */
export function attachmentsView(change) {
  const element = h("div.attachments");
  let shown = [];

  function draw(images) {
    if (images.length === shown.length && images.every((src, index) => src === shown[index])) return;
    shown = images;
    const thumbnail = (src, index) =>
      h(
        "span",
        imageView(src),
        iconButton("close", "Remove the image", () => change(images.toSpliced(index, 1))),
      );
    fill(element, images.map(thumbnail));
  }

  return { element, draw };
}

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
