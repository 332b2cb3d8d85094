// Time series, drawn by uPlot in the theme's colours.

import { empty, h } from "./dom.js";
import { NONE, clock } from "./format.js";

const HEIGHT = 190;
/** More lines than colours could not be told apart. */
export const MAX_LINES = 6;

/** Makes a card that keeps its plot, and the cursor on it, across refreshes. `top` fixes the axis. */
export function plot(title, { format, top, whole, nothing, viewSignal }) {
  const area = h("div.plot", { role: "img", "aria-label": `Plot: ${title}` });
  const blank = empty(...nothing);
  blank.hidden = true;
  let chart, shape;
  const sizes = new ResizeObserver(() => chart?.setSize({ width: area.clientWidth, height: HEIGHT }));
  sizes.observe(area);
  viewSignal.addEventListener("abort", () => {
    sizes.disconnect();
    chart?.destroy();
  });

  /** Draws the history. Each line has a `label`, and `of`, which gives a point's value or null. */
  function draw({ started, window: { points } }, lines) {
    const data = [points.map((point) => started + point.to), ...lines.map((line) => points.map(line.of))];
    area.hidden = data.slice(1).every((values) => values.every((value) => value === null));
    blank.hidden = !area.hidden;
    const wanted = JSON.stringify([lines.map((line) => line.label), colour("--text"), area.hidden]);
    if (wanted === shape) return chart?.setData(data);
    chart?.destroy();
    shape = wanted;
    chart = area.hidden ? null : new uPlot(options(lines), data, area);
  }

  function options(lines) {
    const axis = { stroke: colour("--quiet"), font: "12px system-ui, sans-serif", ticks: { show: false } };
    const grid = { stroke: colour("--line"), width: 1 };
    const times = (_, ticks, _axis, _space, step) => ticks.map((time) => new Date(1000 * time).toLocaleTimeString("en-GB").slice(0, step < 60 ? 8 : 5));
    const counts = whole ? { incrs: [1, 10, 100, 1e3, 1e4, 1e5].flatMap((unit) => [unit, 2 * unit, 5 * unit]) } : {};
    const series = lines.map(({ label, dashed, tone }, index) => ({
      label,
      stroke: colour(tone ?? `--s${index}`),
      width: 2,
      dash: dashed ? [6, 5] : undefined,
      points: { size: 5, fill: colour(tone ?? `--s${index}`), show: false, filter: isolatedPoints },
      // With the cursor elsewhere, the legend has the latest value.
      value: (chart, value, line, at) => format((at === null ? chart.data[line].at(-1) : value) ?? null),
    }));
    return {
      width: area.clientWidth,
      height: HEIGHT,
      padding: [10, 26, 0, 0],
      cursor: { y: false, drag: { x: false } },
      scales: {
        // uPlot's own bounds for a single point are days apart.
        x: { range: ({ data: [times] }) => [Math.min(times[0], times.at(-1) - 10), times.at(-1)] },
        y: { range: (_, _low, high) => [0, top ?? (high > 0 ? 1.15 * high : 1)] },
      },
      axes: [
        { ...axis, grid: { show: false }, size: 28, space: 90, values: times },
        { ...axis, ...counts, grid, size: 54, values: (_, ticks) => ticks.map(format) },
      ],
      series: [{ label: "at", value: (chart, time) => (time ??= chart.data[0].at(-1)) ? clock(1000 * time) : NONE }, ...series],
    };
  }

  return { node: h("section.card", h("h2", title), area, blank), draw };
}

/** Returns the points that no line reaches, which need a dot to be seen. */
function isolatedPoints(chart, line) {
  const has = (index) => (chart.data[line][index] ?? null) !== null;
  return [...chart.data[line].keys()].filter((index) => has(index) && !has(index - 1) && !has(index + 1));
}

/** Resolves a CSS variable, because a canvas knows neither variables nor `light-dark()`. */
function colour(name) {
  const probe = document.body.appendChild(h("span", { style: { color: `var(${name})` } }));
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

/** Returns a backend's counts in a point of the history, if it was there. */
export const countsOf = (point, [pool, name]) =>
  point.backends.find(([[itsPool, itsName]]) => itsPool === pool && itsName === name)?.[1];
