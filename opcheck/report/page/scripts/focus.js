// Keeps the reader's place: the focus and the scrolling follow a link, and come back with Back.

const [views, bar, main, statusLine] = ["#views", ".controls", "main", "#found"].map((selector) => document.querySelector(selector));
const places = new Map();

function rememberPlace(list) {
  const node = document.activeElement;
  places.set(list, { node, href: node.getAttribute("href"), top: scrollY });
}

// A list of cases is built anew, so a link in it is found again by where it leads.
function restorePlace(list) {
  if (!places.has(list)) return enterView();
  const { node, href, top } = places.get(list);
  const candidates = [node, ...selectAll("main a").filter((link) => link.getAttribute("href") === href)];
  scrollTo(0, top);
  const target = candidates.find((each) => each !== document.body && each.checkVisibility()) ?? statusLine;
  if (target.matches("td[title]")) makeTabStop(target);
  target.focus({ preventScroll: true });
}

function focusStatus() {
  statusLine.focus({ preventScroll: true });
}

// Bring the view on screen: at its opened row, if it has one.
function enterView() {
  const opened = main.querySelector("section:not([hidden]) details[data-key][open]:not([hidden]) > summary");
  (opened ?? statusLine).focus({ preventScroll: true });
  views.scrollIntoView();
  if (opened?.getBoundingClientRect().top > innerHeight / 2) opened.scrollIntoView();
}

// After a click on a tab, which keeps the focus.
function revealView() {
  if (views.getBoundingClientRect().top < 0 || main.getBoundingClientRect().top > 0.75 * innerHeight) views.scrollIntoView();
}

history.scrollRestoration = "manual";
new ResizeObserver(() => views.style.setProperty("--bar", `${bar.offsetHeight}px`)).observe(bar);
// Browsers take an element under the sticky bar for visible. Its scroll-margin counts only here.
main.addEventListener("focusin", ({ target }) => {
  if (target !== statusLine && target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
});
