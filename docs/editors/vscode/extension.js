const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = (context) => {
  const command = vscode.workspace.getConfiguration("regraft").get("command");
  const fileEvents = vscode.workspace.createFileSystemWatcher("**/*.{rules,ops,graph,onnx}");
  context.subscriptions.push(fileEvents);
  client = new LanguageClient(
    "regraft",
    "regraft",
    { command, args: ["lsp"] },
    {
      documentSelector: ["file", "untitled"].map((scheme) => ({ scheme, language: "regraft" })),
      synchronize: { configurationSection: "regraft", fileEvents },
    },
  );
  return client.start();
};

exports.deactivate = () => client?.stop();
