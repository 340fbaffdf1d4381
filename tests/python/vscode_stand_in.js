// Activates the extension with stand-ins for VS Code and its client library, and prints what the
// server that the extension starts says to `initialize`.
const { spawnSync } = require("node:child_process");
const Module = require("node:module");
const path = require("node:path");

const folder = process.argv[2];
const manifest = require(path.join(folder, "package.json"));
const declared = manifest.contributes.configuration.properties;
const seen = {};

class LanguageClient {
  constructor(_id, _name, server, options) {
    Object.assign(seen, { server, options });
  }
  async start() {
    const section = seen.options.synchronize.configurationSection;
    const defaults = Object.entries(declared).map(([key, { default: value }]) => [key.split(".")[1], value]);
    const input = [
      { id: 1, method: "initialize", params: { capabilities: {} } },
      { method: "workspace/didChangeConfiguration", params: { settings: { [section]: Object.fromEntries(defaults) } } },
      { id: 2, method: "shutdown" },
    ]
      .map((message) => JSON.stringify({ jsonrpc: "2.0", ...message }))
      .map((body) => `Content-Length: ${body.length}\r\n\r\n${body}`)
      .join("");
    const output = spawnSync(seen.server.command, seen.server.args, { input }).stdout.toString();
    seen.replies = output.split(/Content-Length: \d+\r\n\r\n/).slice(1).map(JSON.parse);
  }
  async stop() {
    seen.stopped = true;
  }
}

const standIns = {
  vscode: {
    workspace: {
      getConfiguration: (section) => ({ get: (key) => declared[`${section}.${key}`].default }),
      createFileSystemWatcher: (glob) => ({ glob }),
    },
  },
  "vscode-languageclient/node": { LanguageClient },
};
const load = Module._load;
Module._load = (name, ...rest) => standIns[name] ?? load(name, ...rest);

const extension = require(path.join(folder, manifest.main));
extension
  .activate({ subscriptions: [] })
  .then(extension.deactivate)
  .then(() => console.log(JSON.stringify(seen)));
