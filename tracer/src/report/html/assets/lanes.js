// Sorts the data into lanes. An item is a point in time with a `shape`, or else a band.

const OUTCOMES = {
  failure: { tone: "failure", shape: "cross", row: 0, name: "failed or misdelivered" },
  transient: { tone: "transient", shape: "triangle", row: 0, name: "transient fault" },
  unfinished: { tone: "neutral hollow", shape: "circle", row: 1, name: "no verdict" },
  good: { tone: "good", shape: "circle", row: 1, name: "no fault seen" },
};

const EVENT_LANES = {
  address: { label: "Local addresses", shape: "square" },
  dataplane: { label: "Dataplane", shape: "square" },
  config: { label: "Webhooks and Services", shape: "square" },
  restart: { label: "Starts and restarts", shape: "diamond" },
};

/** Of findings and of Services, so many get a lane; the filters reach the rest. */
const MOST_LANES = 8;

const inOrder = (items) => items.sort((a, b) => a.at - b.at);

const connectionItems = data.lanes.map(() => []);
for (const series of data.series) {
  const finding = data.findings[series.finding];
  const { tone, shape, row } = OUTCOMES[series.outcome];
  const { node } = data.lanes[series.lane];
  const { target, outcome } = series;
  const shared = { tone, shape, row, node, target, outcome, finding, cause: finding?.cause ?? null };
  const items = connectionItems[series.lane];
  for (const connection of series.connections) {
    items.push({ kind: "connection", ...shared, ...connection, count: 1 });
  }
  for (const [at, last, count] of series.bins) items.push({ kind: "bin", ...shared, at, last, count });
}
connectionItems.forEach(inOrder);

const hatched = (gap) => ({ kind: "gap", tone: "hatched", ...gap });

const apiserverLanes = data.lanes.map((lane, index) => ({
  group: "Connections, by apiserver",
  label: lane.node,
  node: lane.node,
  rows: connectionItems[index].some((item) => item.row === 0) ? 2 : 1,
  items: connectionItems[index],
  backdrop: lane.unwatched.map(hatched),
}));

const findingLanes = data.findings.filter((finding) => finding.dated).map((finding) => ({
  group: "Findings",
  label: finding.cause,
  note: finding.subject,
  target: finding.target,
  cause: finding.cause,
  nodes: finding.nodes,
  items: [{ kind: "finding", tone: `solid ${finding.severity}`, at: finding.at, until: finding.until, finding }],
}));

const endpointLanes = data.services.map(({ name, states, until }) => ({
  group: "Endpoints",
  label: name.slice(name.indexOf("/") + 1),
  note: name.slice(0, name.indexOf("/")),
  target: name,
  items: states.map((state, index) => ({
    kind: "endpoints",
    tone: state.ready ? "good" : "risk",
    at: state.at,
    until: states[index + 1]?.at ?? until,
    text: state.text,
    target: name,
  })),
}));

const eventLanes = data.events.map(({ topic, omitted, items }) => {
  const shared = { kind: "event", tone: "neutral", row: 0, count: 1, ...EVENT_LANES[topic] };
  return {
    group: "Changes",
    label: shared.label,
    note: omitted ? `${omitted.toLocaleString("en")} more are left out` : undefined,
    optional: true,
    items: inOrder(items.map((event) => ({ ...shared, ...event }))),
  };
});

const gapLanes = [...new Set(data.gaps.map((gap) => gap.what))].map((what) => ({
  group: "Not watched",
  label: what[0].toUpperCase() + what.slice(1),
  optional: true,
  items: inOrder(data.gaps.filter((gap) => gap.what === what).map(hatched)),
}));

/** The lanes that pass the filters, and a note on those that there is no room for. */
function filteredLanes({ target, node, cause }) {
  // What belongs to no webhook, node or cause in particular stays: it is the context.
  const passes = (thing) =>
    (!target || thing.target === undefined || thing.target === target) &&
    (!node || (thing.nodes?.includes(node) ?? (thing.node ?? node) === node)) &&
    (!cause || thing.cause === undefined || thing.cause === cause);
  const narrow = (lanes) =>
    lanes
      .filter(passes)
      .map((lane) => ({ ...lane, items: lane.items.filter(passes) }))
      .filter((lane) => lane.items.length || !lane.optional);
  const findings = narrow(findingLanes);
  const endpoints = narrow(endpointLanes).filter(
    (lane) => !cause || findings.some((finding) => finding.target === lane.target),
  );
  const more = [[findings, "more finding"], [endpoints, "more Service"]]
    .filter(([lanes]) => lanes.length > MOST_LANES)
    .map(([lanes, noun]) => count(lanes.length - MOST_LANES, noun));
  return {
    lanes: [
      ...findings.slice(0, MOST_LANES),
      ...narrow(apiserverLanes),
      ...endpoints.slice(0, MOST_LANES),
      ...narrow([...eventLanes, ...gapLanes]),
    ],
    omitted: more.length ? `No lane for ${more.join(" and ")}: filter by webhook or cause to see them.` : "",
  };
}
