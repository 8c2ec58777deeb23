// Draws a wrong tensor's error map and histogram.

const LEVELS = ["usual", "high, but allowed", "up to 4× allowed", "up to 32×", "more"];
const BAR_EDGES = ["1/32", "", "1/8", "", "1/2", "1", "2", "", "8", "", "32", "", "128", ""];
const BAR_LEVELS = [0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 3, 4, 4, 4, 4];
const BARS_WITHIN = 6;
const [WIDTH, HEIGHT] = [416, 128];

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
