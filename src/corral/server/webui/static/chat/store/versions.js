// The tree of a conversation's nodes, which are a chat's messages or a story's steps.
//
// Nodes with one parent are versions of each other. An edit or a retry adds a version, so none is ever replaced.
// The path that is shown follows the chosen version at each fork, or else the newest.
// A message that could not be sent is `withdrawn`. It stays stored, and shows again if another tab has built on it.

import { newId } from "./conversation.js";

export const ROOT = "";

/** Makes a node, which is not in any conversation yet. `parent` is the id of the node before it. */
export const newNode = (parent, fields) => ({ ...fields, id: newId(), parent, created: Date.now() });

/** Returns the changes that store a node. Its images are kept apart, so that its text is stored even if they are not. */
export function storing({ images, ...node }) {
  return { [`node/${node.id}`]: node, ...(images?.length && { [`images/${node.id}`]: images }) };
}

/** Returns the change that shows a node in place of its other versions. */
export const choosing = ({ parent, id }) => ({ [`choice/${parent}`]: id });

/** Returns the changes that show a node, by choosing it and each one before it. */
export function revealing(conversation, node) {
  const changes = {};
  for (; node; node = conversation.get(`node/${node.parent}`)) Object.assign(changes, choosing(node));
  return changes;
}

export const adding = (node) => ({ ...storing(node), ...choosing(node) });

export const imagesOf = (conversation, node) => node.images ?? conversation.get(`images/${node.id}`) ?? [];

export const nodesOf = (conversation) => conversation.derived(tree).nodes;

export const pathOf = (conversation) => conversation.derived(tree).path;

export const childrenOf = (conversation, id) => conversation.derived(tree).children.get(id) ?? [];

function tree(conversation) {
  const stored = Object.values(conversation.under("node/"));
  const nodes = stored.filter(
    ({ id, withdrawn }) => !withdrawn || stored.some(({ parent }) => parent === id),
  );
  nodes.sort((one, other) => one.created - other.created || one.id.localeCompare(other.id));
  const children = Map.groupBy(nodes, ({ parent }) => parent);
  const path = [];
  for (let parent = ROOT; children.has(parent); parent = path.at(-1).id) {
    const versions = children.get(parent);
    path.push(versions.find(({ id }) => id === conversation.get(`choice/${parent}`)) ?? versions.at(-1));
  }
  return { nodes, children, path };
}
