// Lists and calls the tools of the server named on the command line. The SDK checks each schema.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const [command, ...args] = process.argv.slice(2);
const client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command, args, env: process.env }));

const { tools } = await client.listTools();
const status = await client.callTool({ name: "runtime_status", arguments: {} });
const refusal = await client.callTool({ name: "run_code", arguments: { code: "1" } });
await client.close();

console.log(
  JSON.stringify({ tools: tools.map((tool) => tool.name), status: status.structuredContent, refusal }),
);
