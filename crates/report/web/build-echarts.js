// Writes ../assets/echarts: the parts of Apache ECharts that the page uses, and their licences.
import { copyFileSync } from "node:fs";
import { buildSync } from "esbuild";

const out = "../assets/echarts";
const contents = `
  import { init, use } from "echarts/core";
  import { BarChart, HeatmapChart, LineChart, ScatterChart } from "echarts/charts";
  import { GridComponent, TooltipComponent, VisualMapContinuousComponent } from "echarts/components";
  import { SVGRenderer } from "echarts/renderers";
  use([BarChart, HeatmapChart, LineChart, ScatterChart, GridComponent, TooltipComponent,
       VisualMapContinuousComponent, SVGRenderer]);
  window.echarts = { init };
`;

buildSync({
  stdin: { contents, resolveDir: "." },
  outfile: `${out}/echarts.min.js`,
  bundle: true,
  minify: true,
  target: "es2020",
  legalComments: "eof",
  define: { "process.env.NODE_ENV": '"production"' },
});

for (const [from, to] of [
  ["echarts/LICENSE", "LICENSE"],
  ["echarts/NOTICE", "NOTICE"],
  ["echarts/licenses/LICENSE-d3", "LICENSE-d3"],
  ["zrender/LICENSE", "LICENSE-zrender"],
]) {
  copyFileSync(`node_modules/${from}`, `${out}/${to}`);
}
