import { make, short } from "./dom.js";

const MOST_LABELS = 8;

/** The elements that show one prediction of /predict. */
export function showPrediction(fields) {
  if (fields.tags) return tagged(fields.words, fields.tags);
  const shown = [];
  for (const [name, value] of Object.entries(fields)) {
    if (name === "target") shown.push(make("div", {}, value));
    else if (typeof value === "number") shown.push(make("p", { class: "answer" }, `${name} ${short(value)}`));
    else if (typeof value === "string") shown.push(make("p", { class: "answer" }, value));
    else if (name.endsWith("probabilities")) shown.push(...shares(value));
  }
  return shown;
}

function shares(probabilities) {
  return Object.entries(probabilities)
    .sort((a, b) => b[1] - a[1])
    .slice(0, MOST_LABELS)
    .map(([label, share]) =>
      make(
        "div",
        { class: "share" },
        make("span", {}, label),
        make("progress", { value: share, "aria-label": label }),
        make("span", {}, `${(100 * share).toFixed(1)}%`),
      ),
    );
}

/** Words that continue a span, as I-PER does B-PER, share one mark. */
function tagged(words, tags) {
  const spans = [];
  words.forEach((word, n) => {
    const name = tags[n].replace(/^[BIESLU]-/, "");
    const last = spans.at(-1);
    if (/^[IEL]-/.test(tags[n]) && last?.name === name) last.text += ` ${word}`;
    else spans.push({ name, text: word });
  });
  return spans.flatMap(({ name, text }) => [
    name === "O" ? text : make("mark", {}, text, make("small", {}, name)),
    " ",
  ]);
}
