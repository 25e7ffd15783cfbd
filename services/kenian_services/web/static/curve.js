// One trial's loss curves, drawn in the browser so that they can follow a running trial.

import { h } from "./dom.js";
import { formatValue } from "./status.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [440, 240, 64, 428, 12, 204];
const SERIES = [["train_loss", "training loss"], ["validation_loss", "validation loss"]];
const MIN_LOG_RATIO = 10;

function createShape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function createCurveFigure(curve) {
  const losses = SERIES.flatMap(([key]) => curve?.[key] ?? []).filter((loss) => loss != null);
  if (!losses.length) return h("p.caption", {}, "No loss has been recorded.");
  const [low, high] = [losses.reduce((a, b) => Math.min(a, b)), losses.reduce((a, b) => Math.max(a, b))];
  const isLogScale = low > 0 && high > MIN_LOG_RATIO * low;
  const scale = isLogScale ? Math.log : Number;
  const lastStep = curve.steps.at(-1) || 1;
  const toX = (step) => LEFT + ((RIGHT - LEFT) * step) / lastStep;
  const toY = (loss) => BOTTOM - (BOTTOM - TOP) * (high > low ? (scale(loss) - scale(low)) / (scale(high) - scale(low)) : 0.5);
  const yTicks = [...new Set([low, isLogScale ? Math.sqrt(low * high) : (low + high) / 2, high])].flatMap((loss) => [
    createShape("line", { x1: LEFT, x2: RIGHT, y1: toY(loss), y2: toY(loss) }),
    createShape("text", { x: LEFT - 6, y: toY(loss) + 4, "text-anchor": "end" }, formatValue(loss)),
  ]);
  const xLabels = [[LEFT, "0", "start"], [(LEFT + RIGHT) / 2, "step", "middle"], [RIGHT, lastStep, "end"]].map(([x, text, anchor]) =>
    createShape("text", { x, y: BOTTOM + 22, "text-anchor": anchor }, text),
  );
  const lines = SERIES.map(([key]) => {
    // "l0 0" makes a point visible when it has no neighbor to connect to.
    const commands = curve[key].map((loss, index) => loss != null && `${curve[key][index - 1] == null ? "M" : "L"}${toX(curve.steps[index])} ${toY(loss)}l0 0`);
    return createShape("path", { class: key, d: commands.filter(Boolean).join("") });
  });
  const svg = createShape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Loss by step" }, ...yTicks, ...xLabels, ...lines);
  const legend = SERIES.map(([key, label]) => h(`span.${key}`, {}, label));
  return h("div.curve", {}, h("p.caption", {}, legend, isLogScale && "log scale"), svg);
}
