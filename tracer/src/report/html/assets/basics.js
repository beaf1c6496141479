// The page's data, and what every part needs to show it. Times count microseconds from
// `data.origin`. Text enters the document only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

const iso = (at) => new Date(Math.floor((data.origin + at) / 1000)).toISOString();

/** The time of day in UTC, with up to six decimals. */
function clock(at, decimals = 3) {
  const fraction = String(Math.floor(data.origin + at) % 1e6).padStart(6, "0");
  return iso(at).slice(11, 19) + (decimals ? `.${fraction.slice(0, decimals)}` : "");
}

function duration(micros) {
  const units = [[3600e6, "h"], [60e6, "min"], [1e6, "s"]];
  const [size, unit] = units.find(([size]) => micros >= 2 * size) ?? [1e3, "ms"];
  return `${Number((micros / size).toPrecision(3))} ${unit}`;
}
