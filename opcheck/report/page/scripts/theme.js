// Keeps the reader's choice of theme. It runs in the head, so that the other theme never flashes.

{
  const NEXT = { auto: "dark", dark: "light", light: "auto" };
  const KEY = "opcheck-theme", { dataset } = document.documentElement;
  // A sandboxed frame has no storage, and throws. The choice then lasts until a reload.
  const withStorage = (use) => { try { return use(localStorage); } catch { return null; } };
  const stored = withStorage((storage) => storage.getItem(KEY));
  dataset.theme = Object.hasOwn(NEXT, stored) ? stored : "auto";
  document.addEventListener("DOMContentLoaded", () => {
    const button = document.getElementById("theme");
    button.textContent = `Theme: ${dataset.theme}`;
    button.addEventListener("click", () => {
      dataset.theme = NEXT[dataset.theme];
      button.textContent = `Theme: ${dataset.theme}`;
      withStorage((storage) => storage.setItem(KEY, dataset.theme));
    });
  });
}
