// A minimal virtual DOM, and the elements that all views share. Text is only ever inserted as text nodes.

const SVG_TAGS = new Set(["svg", "g", "line", "path", "rect", "text", "title"]);

// Creates a virtual node (hyperscript). Falsy children are omitted. Attributes named "on..." are event handlers.
export function h(tag, attributes = {}, ...children) {
  return { tag, attributes, children: children.flat(Infinity).filter(Boolean) };
}

// Updates the children of `parent` to match `virtualNodes`. Matching DOM nodes are reused, so that they keep their
// focus, canvas contents and open state.
export function patchChildren(parent, virtualNodes) {
  const unusedNodes = [...parent.childNodes];
  const nodes = virtualNodes.filter(Boolean).map((virtualNode) => {
    const index = unusedNodes.findIndex((node) => getNodeKey(node.virtualNode) === getNodeKey(virtualNode));
    return patchNode(index < 0 ? createNode(virtualNode) : unusedNodes.splice(index, 1)[0], virtualNode);
  });
  for (const node of unusedNodes) node.remove();
  let nextNode = parent.firstChild;
  for (const node of nodes) {
    if (node === nextNode) nextNode = nextNode.nextSibling;
    else parent.insertBefore(node, nextNode);
  }
}

// Caches the last result of an expensive `render` function. Identical arguments return the identical virtual node,
// which `patchNode` skips.
export function memoizeRender(render) {
  let cache = { args: [], result: undefined };
  return (...args) => {
    if (args.some((argument, index) => argument !== cache.args[index])) cache = { args, result: render(...args) };
    return cache.result;
  };
}

function getNodeKey(virtualNode) {
  return virtualNode?.tag ? `${virtualNode.tag} ${virtualNode.attributes.key ?? virtualNode.attributes.id ?? ""}` : "";
}

function createNode({ tag }) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function patchNode(node, virtualNode) {
  const previous = node.virtualNode;
  node.virtualNode = virtualNode;
  if (previous === virtualNode) return node;
  if (!virtualNode.tag) return Object.assign(node, { data: virtualNode });
  for (const name of Object.keys({ ...previous?.attributes, ...virtualNode.attributes })) {
    const value = virtualNode.attributes[name];
    if (name === "key" || value === previous?.attributes[name]) continue;
    if (name.startsWith("on")) node[name] = value;
    else if (value === false || value == null) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  patchChildren(node, virtualNode.children);
  return node;
}

export const renderNote = (...text) => h("p", { class: "muted" }, ...text);
export const renderButton = (label, onclick, attributes = {}) =>
  h("button", { key: label, type: "button", onclick, ...attributes }, label);
export const renderCard = (attributes, ...children) => h("div", { class: "card", ...attributes }, ...children);
export const renderList = (items, emptyText) =>
  items.length ? h("ul", { class: "rows" }, items) : renderNote(emptyText);
