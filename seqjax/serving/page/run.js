import { call } from "./api.js";
import { $, make, short, showError } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN] = [400, 190, 58, 22, 8];
const REFRESH_MILLISECONDS = 2000;
let timer;

/** Follows the run for as long as its view is shown. */
export async function followRun() {
  clearTimeout(timer);
  if ($("run").hidden) return;
  try {
    draw(await (await call("run")).json());
    showError("");
  } catch (error) {
    showError(error.message);
  }
  clearTimeout(timer);
  timer = setTimeout(followRun, REFRESH_MILLISECONDS);
}

function draw({ status, curves, settings }) {
  const parts = [`${status.state}, at step ${status.step}${status.steps ? ` of ${status.steps}` : ""}`];
  if (status.seconds_left) parts.push(`${Math.ceil(status.seconds_left / 60)} min left`);
  if (status.best !== null) parts.push(`best ${status.best_by} ${short(status.best)} at step ${status.best_step}`);
  update($("progress"), [parts.join(" · ")]);
  const names = new Set(["loss", ...Object.keys(curves).map((name) => name.replace(/^valid_/, ""))]);
  const charts = [...names].map((name) => chart(name, { training: curves[name], validation: curves[`valid_${name}`] }));
  update($("curves"), charts.filter(Boolean));
  const rows = Object.entries(settings).map(([key, value]) =>
    make("tr", {}, make("th", { scope: "row" }, key), make("td", {}, String(value))),
  );
  update($("config"), rows);
}

/** Leaves what has not changed alone, so that a selection in it lasts. */
function update(element, children) {
  const next = element.cloneNode();
  next.append(...children);
  if (!next.isEqualNode(element)) element.replaceChildren(...next.childNodes);
}

function chart(name, given) {
  const series = Object.entries(given).filter(([, points]) => points?.length);
  if (!series.length) return null;
  const all = series.flatMap(([, points]) => points);
  const last = Math.max(1, ...all.map(([step]) => step));
  const [low, high] = [Math.min, Math.max].map((pick) => pick(...all.map(([, value]) => value)));
  const x = (step) => LEFT + (step / last) * (WIDTH - LEFT - MARGIN);
  const y = (value) => HEIGHT - BOTTOM - (high > low ? (value - low) / (high - low) : 0.5) * (HEIGHT - BOTTOM - MARGIN);

  const drawing = make("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${name} by step` });
  for (const value of new Set([low, (low + high) / 2, high])) {
    drawing.append(
      make("line", { x1: LEFT, x2: WIDTH - MARGIN, y1: y(value), y2: y(value) }),
      make("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, short(value)),
    );
  }
  drawing.append(
    make("text", { x: LEFT, y: HEIGHT - 4 }, "step 0"),
    make("text", { x: x(last), y: HEIGHT - 4, "text-anchor": "end" }, String(last)),
  );
  const caption = make("figcaption", {}, make("b", {}, name.replaceAll("_", " ")));
  for (const [kind, points] of series) {
    const places = points.map(([step, value]) => [x(step), y(value)]);
    drawing.append(make("polyline", { class: kind, points: places.join(" ") }));
    if (kind === "validation" || points.length === 1) {
      drawing.append(...places.map(([cx, cy]) => make("circle", { class: kind, cx, cy, r: 2.5 })));
    }
    caption.append(make("span", { class: kind }, `${kind} ${short(points.at(-1)[1])}`));
  }
  return make("figure", {}, caption, drawing);
}
