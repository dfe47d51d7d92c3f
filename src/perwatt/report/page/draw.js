const ink = getComputedStyle(document.body).getPropertyValue("--dim");
const axis = { gridcolor: "rgba(128,136,148,.18)", zerolinecolor: ink, zeroline: false, automargin: true };
const look = {
  paper_bgcolor: "rgba(0,0,0,0)",
  plot_bgcolor: "rgba(0,0,0,0)",
  font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: ink },
  margin: { l: 10, r: 16, t: 10, b: 10 },
  legend: { orientation: "h", traceorder: "normal", itemwidth: 30, font: { size: 11 }, x: 0, y: 1.02, yanchor: "bottom" },
  xaxis: axis,
  yaxis: { ...axis, title: { standoff: 10 } },
};
// The tool bar stays off: one of its buttons offers to upload the chart.
const config = { responsive: true, displayModeBar: false };
for (const place of document.querySelectorAll("[data-chart]")) {
  const { data, layout } = JSON.parse(place.dataset.chart);
  Plotly.newPlot(place, data, { ...layout, template: { layout: look } }, config);
}
