// Keeps all that the reader has chosen in the address, so that a view has a link and outlasts a reload.

const state = {
  parameters: new URLSearchParams(location.hash.slice(1)),
  listeners: [],

  get(name) {
    return this.parameters.get(name);
  },

  // Sets each name to a value or a list of values, or removes it for null.
  // With `isJump`, the browser's Back button returns to the view before.
  set(changes, isJump = false) {
    for (const [name, values] of Object.entries(changes)) {
      this.parameters.delete(name);
      for (const value of [values ?? []].flat()) this.parameters.append(name, value);
    }
    history[isJump ? "pushState" : "replaceState"](null, "", `#${this.parameters}`);
    this.announce();
  },

  announce() {
    for (const listener of this.listeners) listener();
  },
};

// Returns the numbers of the entries that are chosen in the legend.
function chosenEntries() {
  const ids = state.parameters.getAll("entry");
  return data.entries.flatMap((entry, number) => (ids.includes(entry.id) ? [number] : []));
}

function scrollToSection() {
  const section = all("section").find(({ id }) => id === state.get("section"));
  section?.scrollIntoView();
  section?.focus({ preventScroll: true });
}

function followLinks() {
  // A link within the page changes only the choices that it names.
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    if (!link || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    state.set(Object.fromEntries(new URLSearchParams(link.hash.slice(1))), true);
    scrollToSection();
  });
  addEventListener("popstate", () => {
    state.parameters = new URLSearchParams(location.hash.slice(1));
    state.announce();
    scrollToSection();
  });
}

// Ties a menu to the choice of its name. A choice that it does not offer shows its default.
function bindMenu(menu) {
  const fallback = menu.value;
  const section = menu.closest("section").id;
  menu.onchange = () => state.set({ [menu.name]: menu.value, section });
  state.listeners.push(() => {
    const value = state.get(menu.name);
    menu.value = [...menu.options].some((option) => option.value === value) ? value : fallback;
  });
}

const menuValue = (name) => document.querySelector(`select[name="${name}"]`).value;

function bindLegend() {
  for (const chip of all("#legend [data-entry]")) {
    const number = Number(chip.dataset.entry);
    chip.onclick = () => {
      const chosen = new Set(chosenEntries());
      if (!chosen.delete(number)) chosen.add(number);
      state.set({ entry: [...chosen].map((n) => data.entries[n].id) });
    };
    state.listeners.push(() => {
      chip.ariaPressed = chosenEntries().includes(number);
      chip.classList.toggle("dim", chosenEntries().length > 0 && chip.ariaPressed === "false");
    });
  }
  const reset = document.getElementById("all-entries");
  reset.onclick = () => state.set({ entry: null });
  state.listeners.push(() => (reset.hidden = !chosenEntries().length));
}
