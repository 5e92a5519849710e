// Draws one step: a lane for each SM, under a ruler of layers and a track of memory's bandwidth.
// Times are in ns. Names from the spec reach the page only through textContent and fillText.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const canvas = byId("timeline");
const pen = canvas.getContext("2d");

const [WAITING, COMMUNICATION, HANDOFF, WORKING, STARVED, TASK_STATES] = [0, 1, 2, 3, 4, 5];
const STALL_COLOURS = { [WAITING]: "#eceff3", [COMMUNICATION]: "#8a1fb8", [HANDOFF]: "#59636f" };
const [INK, MUTED, CRITICAL, STARVED_ALPHA] = ["#1d2530", "#5f6b7a", "#c1121f", 0.4];
// In px: the margin for labels, and the top of each track.
const [LEFT, LAYERS_TOP, MEMORY_TOP] = [84, 18, 40];
const MEMORY_HEIGHT = data.memory ? 40 : 0;
const LANES_TOP = MEMORY_TOP + MEMORY_HEIGHT + 6;
const LANE = Math.max(1, Math.min(24, Math.floor(540 / data.sms)));
const HEIGHT = LANES_TOP + LANE * data.sms + 2;
const LEAST_WINDOW = Math.min(200, data.length);

const tasks = data.op.map((_, task) => task);
const spent = (task, state) => data.spent[task * TASK_STATES + state];
const ready = tasks.map((t) => data.free[t] + spent(t, WAITING) + spent(t, COMMUNICATION) + spent(t, HANDOFF));
const ended = tasks.map((t) => ready[t] + spent(t, WORKING) + spent(t, STARVED));
const opColour = (name) => data.colours[name];
const us = (ns) => `${(ns / 1e3).toLocaleString("en", { maximumFractionDigits: 2 })} µs`;

// Each layer's extent, from its first task's start to its last one's end.
const layers = new Map();
for (const task of tasks) {
  const layer = data.ops[data.op[task]][1];
  const [from, to] = layers.get(layer) ?? [Infinity, 0];
  if (layer !== null) layers.set(layer, [Math.min(from, ready[task]), Math.max(to, ended[task])]);
}

let [start, end, selected] = [0, data.length, -1];
let width = 0; // read once a frame, as each read of the layout is slow
const xOf = (ns) => LEFT + ((ns - start) / (end - start)) * (width - LEFT);
const nsOf = (x) => start + ((x - LEFT) / (width - LEFT)) * (end - start);
const laneTop = (task) => LANES_TOP + data.sm[task] * LANE;

function fill(from, to, top, height) {
  const left = Math.max(LEFT, xOf(from));
  const right = Math.min(width, xOf(to));
  if (right > left) pen.fillRect(left, top, right - left, height);
}

function drawRulers() {
  const rough = (end - start) / Math.max(2, width / 150);
  const power = 10 ** Math.floor(Math.log10(rough));
  const tick = power * [1, 2, 5, 10].find((n) => n * power >= rough);
  pen.fillStyle = MUTED;
  for (let ns = Math.ceil(start / tick) * tick; ns < end; ns += tick) {
    pen.fillRect(xOf(ns), 2, 1, 13);
    const label = us(Math.abs(ns));
    if (xOf(ns) + 4 + pen.measureText(label).width <= xOf(end)) pen.fillText(label, xOf(ns) + 4, 12);
  }
  pen.fillText("layer", 0, LAYERS_TOP + 13);
  for (const [layer, [from, to]] of layers) {
    pen.fillStyle = layer % 2 ? "#dbe7f3" : "#eef3f9";
    fill(from, to, LAYERS_TOP, 18);
    const left = Math.max(LEFT, xOf(from));
    pen.fillStyle = INK;
    if (xOf(to) - left > 20) pen.fillText(layer, left + 4, LAYERS_TOP + 13);
  }
  pen.fillStyle = MUTED;
  for (let sm = 0; sm < data.sms; sm += data.rankSms) {
    const label = data.rankSms < data.sms ? `rank ${sm / data.rankSms}` : `${data.sms} SMs`;
    pen.fillText(label, 0, LANES_TOP + sm * LANE + 10);
  }
}

function drawMemory({ edges, shares }) {
  pen.fillStyle = MUTED;
  const label = ["memory use,", "estimated, of", `${Math.round(data.gbs)} GB/s`];
  label.forEach((line, i) => pen.fillText(line, 0, MEMORY_TOP + 11 + 13 * i));
  pen.fillStyle = "#fbe3d0";
  fill(start, end, MEMORY_TOP, MEMORY_HEIGHT);
  pen.fillStyle = "#7f9bb8";
  pen.beginPath();
  const within = (ns) => Math.max(LEFT, Math.min(width, xOf(ns)));
  const bottom = MEMORY_TOP + MEMORY_HEIGHT;
  pen.moveTo(LEFT, bottom);
  shares.forEach((share, i) => {
    pen.lineTo(within(edges[i]), bottom - share * MEMORY_HEIGHT);
    pen.lineTo(within(edges[i + 1]), bottom - share * MEMORY_HEIGHT);
  });
  pen.lineTo(width, bottom);
  pen.fill();
}

function drawLanes() {
  const visible = tasks.filter((task) => ended[task] > start && data.free[task] < end);
  const height = LANE > 3 ? LANE - 1 : LANE;
  const at = data.free.slice();
  for (let state = 0; state < TASK_STATES; state++) {
    let colour = null;
    pen.globalAlpha = state === STARVED ? STARVED_ALPHA : 1;
    for (const task of visible) {
      const own = STALL_COLOURS[state] ?? opColour(data.ops[data.op[task]][0]);
      if (own !== colour) pen.fillStyle = colour = own;
      fill(at[task], (at[task] += spent(task, state)), laneTop(task), height);
    }
  }
  pen.globalAlpha = 1;
}

function drawMarks() {
  pen.save();
  pen.beginPath();
  pen.rect(LEFT, 0, width, HEIGHT);
  pen.clip();
  pen.lineWidth = 2;
  if (byId("critical").checked) {
    pen.strokeStyle = CRITICAL;
    pen.beginPath();
    for (const task of data.path) {
      for (const ns of [ready[task], ended[task]]) pen.lineTo(xOf(ns), laneTop(task) + LANE / 2);
    }
    pen.stroke();
  }
  if (selected >= 0) {
    const left = xOf(ready[selected]);
    pen.strokeStyle = "#000";
    pen.strokeRect(left - 1, laneTop(selected) - 2, xOf(ended[selected]) - left + 2, LANE + 3);
  }
  pen.restore();
}

function draw() {
  width = canvas.clientWidth;
  [canvas.width, canvas.height] = [width * devicePixelRatio, HEIGHT * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  drawRulers();
  if (data.memory) drawMemory(data.memory);
  drawLanes();
  drawMarks();
  byId("window").textContent = `${us(start)} to ${us(end)}`;
}

function show(from, length) {
  length = Math.max(LEAST_WINDOW, Math.min(length, data.length));
  start = Math.max(0, Math.min(from, data.length - length));
  end = start + length;
  draw();
}

function zoom(factor, about = (start + end) / 2) {
  const length = Math.max(LEAST_WINDOW, (end - start) * factor);
  show(about - ((about - start) * length) / (end - start), length);
}

function describe(task) {
  if (task < 0) return "Point at a task for its times.";
  const [name, layer, line] = data.ops[data.op[task]];
  const states = data.states.slice(0, TASK_STATES).flatMap((label, state) => (spent(task, state) ? `${label} ${us(spent(task, state))}` : []));
  const rank = data.rankSms < data.sms ? ` of rank ${Math.floor(data.sm[task] / data.rankSms)}` : "";
  return `${data.names[name]}${layer === null ? "" : ` of layer ${layer}`} (${line}) on SM ${data.sm[task] % data.rankSms}${rank}: ${states.join(", ")}`;
}

function select(task) {
  selected = task;
  byId("blame").disabled = task < 0 || data.heldBy[task] < 0;
  byId("details").textContent = describe(task);
}

function goTo(task) {
  select(task);
  const length = Math.max(4 * (ended[task] - ready[task]), data.length / Math.max(layers.size, 1));
  show((ready[task] + ended[task] - length) / 2, length);
}

function taskAt({ offsetX, offsetY }) {
  const [sm, ns] = [Math.floor((offsetY - LANES_TOP) / LANE), nsOf(offsetX)];
  return offsetX < LEFT ? -1 : tasks.findIndex((t) => data.sm[t] === sm && data.free[t] <= ns && ns < ended[t]);
}

let press = null; // where a drag began
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  zoom(event.deltaY < 0 ? 0.8 : 1.25, nsOf(Math.max(LEFT, event.offsetX)));
}, { passive: false });
canvas.addEventListener("pointerdown", (event) => {
  press = { x: event.offsetX, start, moved: false };
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointermove", (event) => {
  if (!press) return void (byId("details").textContent = describe(taskAt(event)));
  press.moved ||= Math.abs(event.offsetX - press.x) > 3;
  if (press.moved) show(press.start + nsOf(press.x) - nsOf(event.offsetX), end - start);
});
canvas.addEventListener("pointerup", (event) => {
  if (press && !press.moved) select(taskAt(event));
  press = null;
  draw();
});
canvas.addEventListener("pointercancel", () => (press = null));
canvas.addEventListener("pointerleave", () => select(selected));
byId("zoom-in").addEventListener("click", () => zoom(0.5));
byId("zoom-out").addEventListener("click", () => zoom(2));
byId("fit").addEventListener("click", () => show(0, data.length));
byId("critical").addEventListener("change", draw);
byId("blame").addEventListener("click", () => goTo(data.heldBy[selected]));
addEventListener("resize", draw);
for (const link of document.querySelectorAll("[data-task]")) {
  link.addEventListener("click", () => {
    goTo(Number(link.dataset.task));
    byId("controls").scrollIntoView();
  });
}

function addToLegend(label, colour, opacity = 1) {
  const [item, swatch] = [document.createElement("span"), document.createElement("i")];
  Object.assign(swatch.style, { background: colour, opacity });
  item.append(swatch, label);
  byId("legend").append(item);
}

data.names.forEach((name, number) => addToLegend(name, opColour(number)));
addToLegend("paler: starved", opColour(0), STARVED_ALPHA);
for (const [state, colour] of Object.entries(STALL_COLOURS)) {
  if (tasks.some((task) => spent(task, Number(state)))) addToLegend(data.states[state], colour);
}
canvas.style.height = `${HEIGHT}px`;
select(-1);
draw();
