const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const server = { command: workspace.getConfiguration("archdsl").get("command"), args: ["lsp"] };
  client = new LanguageClient("archdsl", "archdsl", server, { documentSelector: [{ language: "arch" }] });
  return client.start();
};

exports.deactivate = () => client?.stop();
