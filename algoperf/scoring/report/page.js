// Choosing a name in a legend dims every other entry. The rest of the page needs no script.
let chosen = null;
document.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-entry]");
  if (!button) return;
  chosen = chosen === button.dataset.entry ? null : button.dataset.entry;
  for (const element of document.querySelectorAll("#profiles [data-entry], #curves [data-entry]")) {
    const isChosen = element.dataset.entry === chosen;
    element.classList.toggle("dim", chosen !== null && !isChosen);
    if (element.matches("button")) element.setAttribute("aria-pressed", isChosen);
  }
});
