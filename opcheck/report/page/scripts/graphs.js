// Draws a block's graph as it was written, and as the passes leave it under one setting.

const MAX_PARAMETERS = 8;
const LINE = 20;

function abridgeParameters(lines) {
  const others = lines.filter((line) => /^(parameter|state) /.test(line)).slice(MAX_PARAMETERS);
  return lines.flatMap((line) => (
    line === others[0] ? `… and ${others.length} more parameters and states` : others.includes(line) ? [] : line
  ));
}

// Draw a line for each node, and beside them an arc from each value to its uses.
function renderGraph(title, text) {
  const gutter = 56, lines = abridgeParameters(text.split("\n")), madeAt = new Map(), marks = [];
  const rows = lines.map((line, index) => {
    const y = (index + 0.5) * LINE;
    const given = line.match(/^(?:input|parameter|state|value) (\w+):/);
    const [, name, uses] = line.match(/^\s*(\w+) = \w+\((.*)\) ->/) ?? line.match(/^()return (.*)/) ?? [];
    for (const [used] of uses?.matchAll(/\w+(?![\w=])/g) ?? []) {
      if (!madeAt.has(used)) continue;
      const from = madeAt.get(used), bulge = Math.min(gutter + 8, 10 + 14 * Math.sqrt((y - from) / LINE));
      marks.push(createSvg("path", { d: `M${gutter - 4} ${from}c${-bulge} 0 ${-bulge} ${y - from} 0 ${y - from}` }));
    }
    if (name || line.startsWith("input ")) madeAt.set(name || given?.[1], y);
    if (uses !== undefined || line.startsWith("input ")) marks.push(createSvg("circle", { cx: gutter - 4, cy: y, r: 2.5 }));
    const kind = given ? "given" : /^\s*_/.test(line) ? "inserted" : /:$/.test(line) ? "group" : /\] N\w+C$/.test(line) ? "moved" : "";
    return element("code", { class: kind }, line);
  });
  return element("div", {}, element("h4", {}, title),
    element("div", { class: "graph", tabindex: 0, role: "group", "aria-label": title },
      createSvg("svg", { width: gutter, height: lines.length * LINE, "aria-hidden": true }, marks), element("div", {}, rows)));
}

// The buttons are made once, so that the one that was pressed keeps the focus.
async function showGraphs(slot, wanted) {
  const graphs = new Map(await decompress(document.getElementById("graphs")));
  const { "": written = "", ...optimised } = graphs.get(slot.dataset.block);
  const settings = Object.keys(optimised), chosen = settings.includes(wanted) ? wanted : settings.at(-1);
  if (!slot.firstChild) {
    const buttons = settings.map((graph) => createButton(graph, () => change({ graph }, { replaces: true })));
    slot.append(...buttons, element("div", { class: "panes" }));
  }
  for (const button of selectAll("button", slot)) button.setAttribute("aria-pressed", button.textContent === chosen);
  fill(slot.lastChild, renderGraph("As written", written), chosen && renderGraph("After the passes", optimised[chosen]));
}
