// Shows what the address asks for. All that the reader does changes the address, and ends here.
// A function that shows a view returns the words on how much of it matches.

const SHOW_VIEW = { grid: showGrid, cases: showCases };
// The addresses, less OVER_THE_LIST, of the list that was last asked for and of the one on screen.
let askedList, drawnList;
// Unpacking cases takes time, so each drawing waits for the one before it.
let drawing = Promise.resolve();

function getList(state) {
  return buildAddress({ ...state, ...OVER_THE_LIST });
}

async function draw(arrive) {
  const state = readAddress(), section = document.getElementById(state.view), list = getList(state);
  if (list !== drawnList) {
    statusLine.textContent = await (SHOW_VIEW[state.view] ?? showRows)(state, section) || "";
    drawnList = list;
  }
  await showOpened(state, section);
  arrive?.(list);
  await showCase(state);
}

// arrive: moves the focus and scrolls, once the view is there.
async function show(arrive) {
  const state = readAddress();
  if (askedList && askedList !== getList(state)) rememberPlace(askedList);
  askedList = getList(state);
  if (!state.case) dialog.close();
  showControls(state);
  main.ariaBusy = true;
  const own = drawing = drawing.then(() => draw(arrive)).catch(reportError);
  await own;
  if (own === drawing) main.ariaBusy = false;
}

function go(address, { replaces = false, arrive } = {}) {
  const opensCase = Boolean(readAddress(address).case) && !readAddress().case;
  history[replaces || address === location.hash ? "replaceState" : "pushState"]({ opensCase }, "", address);
  return show(arrive);
}

function change(changes, options) {
  return go(buildAddress({ ...readAddress(), ...changes }), options);
}

function visit(address) {
  return go(address, { arrive: enterView });
}

// A link leads to its own address and to nothing else, unless it `stays` over the present list.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  link.focus({ preventScroll: true });
  const address = link.getAttribute("href");
  if ("stays" in link.dataset) change({ on: "", ...parseQuery(address.slice(1)) });
  else if (link.closest("nav")) go(address, { arrive: revealView });
  else visit(address);
});
window.addEventListener("popstate", () => show(askedList === getList(readAddress()) ? null : restorePlace));
for (const command of selectAll(".command")) command.replaceWith(renderCommand(command.textContent));
document.documentElement.classList.add("live");
show((readAddress().open.length || isNarrowed(readAddress())) ? enterView : null);
