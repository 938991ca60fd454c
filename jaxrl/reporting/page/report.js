// Draws the charts and the completions. A run's text only ever becomes text nodes, and never markup.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
data.groups = data.groups.map((steps) => steps.map((groups) => groups.map((group) => JSON.parse(group))));
const find = (selector) => document.querySelector(selector);
const switches = [...document.querySelectorAll("#runs input")];

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function layoutOf(chart) {
  const style = getComputedStyle(document.body);
  const [line, muted, card, text] = ["line", "muted", "card", "text"].map((name) => style.getPropertyValue(`--${name}`));
  const axis = { gridcolor: line, zeroline: false, automargin: true, ticklabelstandoff: 4, exponentformat: "e" };
  return {
    margin: { l: 36, r: 10, t: 8, b: 24 },
    font: { family: style.fontFamily, size: 11, color: muted },
    paper_bgcolor: card,
    plot_bgcolor: card,
    xaxis: { ...axis, showgrid: false, linecolor: line, exponentformat: "none", hoverformat: ",d" },
    // A label that moved the top or bottom margin would change the ticks, and Plotly could then redraw without end.
    yaxis: { ...axis, automargin: "left", ...(chart.isLogarithmic && { type: "log", dtick: 1, exponentformat: "none" }) },
    hovermode: "x unified",
    hoverlabel: { bgcolor: card, bordercolor: line, font: { color: text }, namelength: -1 },
    showlegend: chart.hasLegend,
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", font: { size: 10 }, tracegroupgap: 0, maxheight: 0.3 },
    shapes: [...chart.stages.slice(1), ...chart.changes].map(([, step]) => (
      { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: muted, width: 1, dash: "dot" } }
    )),
    annotations: [...chart.stages, ...chart.changes].map(([name, step]) => (
      { text: name, x: step, xanchor: "left", yref: "paper", y: 1, yanchor: "top", showarrow: false, font: { size: 9 } }
    )),
  };
}

function draw(charts, parent) {
  const cards = charts.map((chart) => make("div", "card", make("h3", "", chart.title), make("div", "plot")));
  parent.replaceChildren(...cards);
  const options = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
  charts.forEach((chart, at) => {
    const traces = chart.traces.filter((trace) => switches[trace.meta]?.checked ?? true);
    Plotly.newPlot(cards[at].lastChild, traces, layoutOf(chart), options);
  });
}

function drawCharts() {
  document.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
  draw(data.charts, find("#charts"));
  draw(find("#others").open ? data.otherCharts : [], find("#others .charts"));
}

const short = (number) => String(Number(number.toPrecision(3)));

function tokenOf([text, entropy], mostEntropy) {
  if (entropy === null) return make("span", "aside", text.trim());
  const token = make("span", "token", text);
  token.title = `entropy ${entropy}`;
  token.style.setProperty("--share", Math.min(entropy / mostEntropy, 1));
  return token;
}

function completionOf({ pieces, count, reward, rewards, advantage, length, truncated }, mostEntropy) {
  const parts = Object.entries(rewards).map(([name, value]) => `${name} ${short(value)}`);
  const notes = [
    reward === null ? "not scored" : `reward ${short(reward)}${parts.length > 1 ? ` (${parts.join(", ")})` : ""}`,
    `${length} token${length === 1 ? "" : "s"}${truncated ? ", cut off" : ""}`,
  ];
  const verdict = make(
    "div",
    "verdict",
    make("small", "", "advantage"),
    make("b", "advantage", advantage === null ? "none" : `${advantage > 0 ? "+" : ""}${short(advantage)}`),
    make("small", "count", count > 1 ? `×${count}` : ""),
  );
  const tokens = make("div", "tokens text", ...pieces.map((piece) => tokenOf(piece, mostEntropy)));
  const sign = advantage > 0 ? "above" : advantage < 0 ? "below" : "";
  return make("div", `answer ${sign}`, verdict, tokens, make("small", "", notes.join(" · ")));
}

function messagesOf(messages) {
  const cells = messages.flatMap(([role, text]) => [make("small", "", role || "prompt"), make("div", "text", text)]);
  return make("div", "prompt", ...cells);
}

function groupOf({ prompt, answer, size, completions }, mostEntropy) {
  const earlier = make("details", "earlier", make("summary", "muted", "earlier messages"), messagesOf(prompt.slice(0, -1)));
  earlier.hidden = prompt.length < 2;
  const question = messagesOf([...prompt.slice(-1), ...(answer === null ? [] : [["answer", answer]])]);
  const answers = make("div", "answers", ...completions.map((it) => completionOf(it, mostEntropy)));
  answers.style.setProperty("--width", completions.some((it) => it.pieces.length > 24) ? "290px" : "195px");
  const shown = completions.reduce((sum, it) => sum + it.count, 0);
  const note = shown < size ? [make("small", "", `${shown} of the group's ${size}, from best to worst`)] : [];
  return make("div", "card group", earlier, question, answers, ...note);
}

// One scale for all steps and runs, so that a fall in entropy shows. A few outliers would make the rest pale.
function scaleOfEntropy() {
  const pieces = data.groups.flat(2).flatMap((group) => group.completions).flatMap((it) => it.pieces);
  const entropies = Float64Array.from(pieces, ([, entropy]) => entropy ?? 0).sort();
  return Math.max(Math.ceil(2 * (entropies[Math.floor(0.98 * entropies.length)] ?? 0)) / 2, 0.5);
}

function showCompletions() {
  const [run, slider, mostEntropy] = [find("#run"), find("#step"), scaleOfEntropy()];
  let step = Infinity;
  const show = () => {
    const groups = data.groups[run.value][slider.value];
    step = groups[0].step;
    find("output").textContent = `step ${step.toLocaleString("en")}`;
    find("#groups").replaceChildren(...groups.map((group) => groupOf(group, mostEntropy)));
  };
  const chooseRun = () => {
    const steps = data.groups[run.value];
    slider.max = steps.length - 1;
    slider.value = Math.max(steps.findLastIndex((groups) => groups[0].step <= step), 0);
    show();
  };
  slider.addEventListener("input", show);
  run.addEventListener("change", chooseRun);
  find("#most-entropy").textContent = mostEntropy;
  find("#completions").hidden = false;
  chooseRun();
}

if (find("#run").options.length) showCompletions();
drawCharts();
find("#others").addEventListener("toggle", drawCharts);
for (const source of [...switches, matchMedia("(prefers-color-scheme: dark)")]) source.addEventListener("change", drawCharts);
