export const $ = (id) => document.getElementById(id);

/** Children that are strings become text, and never markup. */
export function make(tag, attributes, ...children) {
  const isDrawing = ["svg", "line", "text", "polyline", "circle"].includes(tag);
  const element = isDrawing
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

export const short = (number) => String(Number(number.toPrecision(4)));
