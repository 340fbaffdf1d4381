// The predicted step: memory over time, and below it when the device and the link are busy.

function drawPlan(plan) {
  const [WIDTH, TOP, BOTTOM, LANE] = [1000, 6, 100, 14];
  const highest = plan.memory.reduce((most, [, bytes]) => Math.max(most, bytes), 1);
  const x = (seconds) => (WIDTH * seconds) / (plan.seconds || 1);
  const y = (bytes) => BOTTOM - ((BOTTOM - TOP) * bytes) / highest;
  const lane = (spans, top) => spans.map(([from, to]) => `M${x(from)},${top}H${x(to)}v${LANE}H${x(from)}z`).join("");
  const steps = plan.memory.map(([seconds, bytes]) => `H${x(seconds)}V${y(bytes)}`).join("");
  const outlines = {
    memory: `M0,${BOTTOM}${steps}H${WIDTH}V${BOTTOM}z`,
    compute: lane([[0, plan.seconds]], BOTTOM + 4),
    stall: lane(plan.stalls, BOTTOM + 4),
    link: lane(plan.link, BOTTOM + LANE + 8),
  };
  for (const [name, outline] of Object.entries(outlines)) byId(`chart-${name}`).setAttribute("d", outline);
  byId("plan-table").textContent = plan.table;
  byId("plan-peak").textContent = plan.peak;
  byId("plan-end").textContent = `${(1e3 * plan.seconds).toLocaleString("en", { maximumSignificantDigits: 4 })} ms`;
  byId("plan-toggle").hidden = false;
  byId("plan-toggle").onclick = () => {
    byId("plan").hidden = !byId("plan").hidden;
    byId("plan-toggle").setAttribute("aria-pressed", !byId("plan").hidden);
  };
}

if (data.plan) drawPlan(data.plan);
