// A plot is one tab stop, and the arrow keys or a tap read out its points.
function setUpPlot(plot) {
  const points = [...plot.querySelectorAll("title")].map((title) => title.parentElement);
  if (!points.length) return;
  const status = make("p", { className: "muted", textContent: "Tap a point, or use the arrow keys, to read it." });
  status.setAttribute("role", "status");
  let current = -1;

  function choose(position) {
    points[current]?.classList.remove("chosen");
    current = clamp(position, 0, points.length - 1);
    points[current].classList.add("chosen");
    status.textContent = points[current].querySelector("title").textContent;
  }

  plot.after(status);
  plot.setAttribute("tabindex", 0);
  plot.setAttribute("role", "application");
  plot.onclick = (event) => points.includes(event.target) && choose(points.indexOf(event.target));
  plot.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
    if (move) { event.preventDefault(); choose(current + move); }
  };
}
