// Draws a wrong tensor's error map and histogram, and a block's graph.

const LEVELS = ["usual", "high, but allowed", "up to 4× allowed", "up to 32×", "more"];
const BAR_EDGES = ["1/32", "", "1/8", "", "1/2", "1", "2", "", "8", "", "32", "", "128", ""];
const BAR_LEVELS = [0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 3, 4, 4, 4, 4];
const BARS_WITHIN = 6;
const MAX_PARAMETERS = 8;
const [WIDTH, HEIGHT, LINE] = [416, 128, 20];

function createCanvas(height, label, ...children) {
  const attributes = { viewBox: `0 0 ${WIDTH} ${height}`, role: "img", "aria-label": label };
  return createSvg("svg", attributes, ...children);
}

function createLabel(x, y, anchor, text) {
  return createSvg("text", { x, y, "text-anchor": anchor }, text);
}

function renderErrorMap({ shape: sizes, map }) {
  const columns = sizes.at(-1) ?? 1;
  const rows = sizes.slice(0, -1).reduce((a, b) => a * b, 1);
  const across = map[0]?.length || 1;
  const left = rows > 1 ? 8 + 7 * String(rows - 1).length : 0;
  const width = Math.min((WIDTH - left) / across, 40);
  const height = Math.min(HEIGHT / map.length, 32);
  const bottom = height * map.length;
  const cells = map.flatMap((row, y) => [...row].map((level, x) => createSvg("rect", {
    class: `level${Number(level)}`, x: left + x * width, y: y * height, width: width - 1, height: height - 1,
  })));
  const ticks = [
    createLabel(left, bottom + 12, "start", "0"),
    columns > 1 && createLabel(left + across * width - 1, bottom + 12, "end", columns - 1),
    rows > 1 && createLabel(left - 5, 9, "end", "0"),
    rows > 1 && createLabel(left - 5, bottom - 2, "end", rows - 1),
  ];
  const swatch = (level) => createSvg("svg", { viewBox: "0 0 1 1" }, createSvg("rect", { class: `level${level}`, width: 1, height: 1 }));
  const remarks = [
    `Where the errors lie in [${sizes.join(", ")}].`,
    sizes.length > 2 && "The last axis runs across, and the others down.",
    rows * columns > map.length * across && "A patch shows its worst element.",
  ];
  return element("figure", { class: "map" },
    element("figcaption", {}, remarks.filter(Boolean).join(" ")),
    createCanvas(bottom + 16, "A map of the errors", cells, ticks),
    element("div", { class: "key" }, LEVELS.map((words, level) => element("span", {}, swatch(level), words))));
}

function countWithinAndOver({ histogram: counts }) {
  return [counts.slice(0, BARS_WITHIN), counts.slice(BARS_WITHIN)].map((some) => some.reduce((a, b) => a + b, 0));
}

function renderHistogram(picture) {
  const counts = picture.histogram, [within, over] = countWithinAndOver(picture).map(formatNumber);
  const [top, width] = [26, WIDTH / BAR_LEVELS.length];
  const tallest = Math.log1p(Math.max(1, ...counts));
  const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 2 });
  const bars = counts.slice(0, BAR_LEVELS.length).flatMap((count, index) => {
    const height = (HEIGHT - top) * Math.log1p(count) / tallest;
    return [
      createSvg("rect", { class: `level${BAR_LEVELS[index]}`, x: index * width + 1, y: HEIGHT - height - 1, width: width - 2, height: height + 1 }),
      count > 0 && createLabel((index + 0.5) * width, HEIGHT - height - 4, "middle", count < 1000 ? count : brief.format(count)),
    ];
  });
  const edge = BARS_WITHIN * width;
  const words = [`${within} within`, `${over} over the budget`];
  return element("figure", { class: "histogram" },
    element("figcaption", {}, "Elements by their error over what is allowed, on log scales."),
    createCanvas(HEIGHT + 16, words.join(", "), bars,
      createSvg("line", { class: "limit", x1: edge, x2: edge, y1: 0, y2: HEIGHT }),
      createLabel(edge - 6, 9, "end", words[0]), createLabel(edge + 6, 9, "start", words[1]),
      BAR_EDGES.map((text, index) => createLabel((index + 1) * width, HEIGHT + 13, "middle", text))));
}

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

function renderGraphs({ "": written, ...optimised }) {
  const panes = element("div", { class: "panes" }, renderGraph("As written", written ?? ""));
  const choices = Object.entries(optimised).map(([setting, text]) => createButton(setting, (chosen) => {
    for (const choice of choices) choice.setAttribute("aria-pressed", choice === chosen);
    panes.replaceChildren(panes.firstChild, renderGraph("After the passes", text));
  }));
  choices.at(-1)?.click();
  return [...choices, panes];
}
