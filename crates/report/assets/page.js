// Draws each <figure> from the JSON inside it (see src/view/chart.rs), and switches the theme.
// Text from a result file reaches the page through textContent and SVG text only, never as markup.
(() => {
  "use strict";

  const root = document.documentElement;
  const css = (name) => getComputedStyle(root).getPropertyValue(name).trim();
  const colours = (name) => css(name).split(/\s+/);
  /** The widths of a half and of a whole plot on A4 or Letter. Paper is laid out after we draw. */
  const PRINT_WIDTHS = { half: 322, wide: 676 };

  function element(tag, className, ...children) {
    const made = Object.assign(document.createElement(tag), { className });
    made.append(...children);
    return made;
  }

  function toggle(pressed, onclick, ...children) {
    const button = Object.assign(element("button", "", ...children), { type: "button", onclick });
    button.setAttribute("aria-pressed", pressed);
    return button;
  }

  function swatch(kind, colour) {
    const made = element("span", `swatch ${kind}`);
    made.style.color = colour;
    return made;
  }

  // Figures

  const short = (value) =>
    (Math.abs(value) < 1000 ? Number(value.toPrecision(3)) : Math.round(value))
      .toLocaleString("en-US", { maximumFractionDigits: 9 });

  function scaled(value, step, units) {
    let index = 0;
    while (index + 1 < units.length && Math.abs(value) >= 0.9995 * step ** (index + 1)) index++;
    return `${short(value / step ** index)} ${units[index]}`;
  }

  const UNITS = {
    number: short,
    share: (value) => `${short(value * 100)}%`,
    seconds: (value) => scaled(value * 1e6, 1000, ["µs", "ms", "s"]),
    bytes: (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]),
    gigabytes_per_second: (value) => `${short(value)} GB/s`,
    times: (value) => `${short(value)}×`,
  };

  const isCategorical = (axis) => axis.categories.length > 0;
  const show = (axis, value) => (isCategorical(axis) ? axis.categories[value] : UNITS[axis.unit](value));
  const fits = (axis, value) => value !== null && (!axis.log || value > 0);

  /** Lines of [label, value], where a label is a list of nodes and strings. */
  const tip = (lines) =>
    element("div", "tip", ...lines.flatMap(([label, value]) => [element("span", "", ...label), element("b", "", value)]));

  // ECharts options

  /** Ends and base of a log axis: ends close to the data, and few enough ticks to read. */
  function logScale(axis, values, most) {
    const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [1, 1];
    const steps = { bytes: [2, 4, 16, 1024], times: [2, 4, 10] }[axis.unit] ?? [10];
    const scales = steps.map((logBase) => {
      const [bottom, top] = [low, high].map((end) => Math.log(end) / Math.log(logBase));
      const from = Math.floor(bottom + 1e-9);
      const to = Math.max(Math.ceil(top - 1e-9), from + 1);
      // An end that the data hardly uses moves in, and loses its label.
      const [trimMin, trimMax] = [bottom - from > 0.6, to - top > 0.6].map((unused) => unused && to - from > 2);
      const [min, max] = [trimMin ? bottom - 0.15 : from, trimMax ? top + 0.15 : to].map((end) => logBase ** end);
      return { logBase, min, max, splitNumber: to - from, trimMin, trimMax };
    });
    return scales.find((scale) => scale.splitNumber <= most) ?? scales.at(-1);
  }

  /** An x axis gets the plot's `width`, to choose how many labels fit. */
  function axisOption(axis, values, width) {
    const isX = width !== undefined;
    const option = {
      type: "value",
      name: isX ? axis.title : "",
      nameLocation: "middle",
      nameGap: 26,
      nameTextStyle: { color: css("--soft"), fontSize: 12 },
      axisLine: { show: isX, onZero: false, lineStyle: { color: css("--rule") } },
      axisTick: { show: false },
      splitLine: { show: !isX, lineStyle: { color: css("--rule") } },
      axisLabel: { color: css("--soft"), fontSize: 11, hideOverlap: true },
    };
    if (isCategorical(axis)) {
      const clip = (name) => (name.length > 24 ? `…${name.slice(-23)}` : name);
      option.axisLabel.formatter = clip;
      const labelWidth = 12 + 6.2 * axis.categories.reduce((most, name) => Math.max(most, clip(name).length), 0);
      if (isX) option.axisLabel.interval = Math.ceil((axis.categories.length * labelWidth) / (width - 50)) - 1;
      return { ...option, type: "category", data: axis.categories };
    }
    option.axisLabel.formatter = UNITS[axis.unit];
    if (axis.log) {
      const { trimMin, trimMax, ...scale } = logScale(axis, values, isX ? width / 60 : 7);
      Object.assign(option.axisLabel, { showMinLabel: !trimMin, showMaxLabel: !trimMax });
      Object.assign(option.splitLine, { showMinLine: !trimMin, showMaxLine: !trimMax });
      return { ...option, type: "log", ...scale };
    }
    const isFull = axis.unit === "share" && Math.max(...values) > 0.8;
    return { ...option, splitNumber: 4, ...(isFull && { min: 0, max: 1, interval: 0.25 }) };
  }

  function traceColour(trace) {
    const palette = colours("--series");
    return trace.mark === "flags" ? css("--alert") : palette[trace.colour % palette.length];
  }

  /** The ECharts series that draw one trace. */
  function seriesOf(trace, index) {
    const [color, data] = [traceColour(trace), trace.points];
    const common = { color, data, emphasis: { disabled: true } };
    const bandEdge = { ...common, type: "line", stack: `band ${index}`, symbol: "none", lineStyle: { opacity: 0 }, z: 1 };
    switch (trace.mark) {
      case "line":
        return [{ ...common, type: "line", symbol: "circle", symbolSize: data.length > 16 ? 3 : 5, showAllSymbol: true, z: 4 }];
      case "dashed":
        return [{ ...common, type: "line", symbol: "none", lineStyle: { type: [5, 4], width: 1.5 }, z: 5 }];
      case "dots":
        return [{ ...common, type: "scatter", symbolSize: 6, itemStyle: { opacity: data.length > 12 ? 0.45 : 0.9 } }];
      case "flags":
        return [{ ...common, type: "scatter", symbol: "diamond", symbolSize: 9, itemStyle: { opacity: 0.9 }, z: 6 }];
      case "bars":
        return [{ ...common, type: "bar", stack: "bars", barCategoryGap: "22%", barMaxWidth: 56 }];
      case "band":
        return [
          { ...bandEdge, data: data.map(([x, low]) => [x, low]) },
          { ...bandEdge, data: data.map(([x, low, high]) => [x, high - low]), areaStyle: { opacity: 0.14 } },
        ];
    }
  }

  function tracesOption({ x, y, traces: all }, hidden, width) {
    const drawable = ([at, ...heights]) => fits(x, at) && heights.every((height) => fits(y, height));
    const traces = all
      .filter((trace) => !hidden.has(trace.name))
      .map((trace) => ({ ...trace, points: trace.points.filter(drawable) }));
    const points = traces.flatMap((trace) => trace.points);
    const stacked = traces.some((trace) => trace.mark === "bars");

    /** Every trace's value at one x; several dots there become a range. */
    const linesAt = (at) =>
      traces.flatMap((trace) => {
        const heights = trace.points.filter((point) => point[0] === at).flatMap((point) => point.slice(1));
        if (!heights.length) return [];
        const ends = new Set([Math.min(...heights), Math.max(...heights)].map((end) => show(y, end)));
        const name = ends.size > 1 ? `${trace.name}, range` : trace.name;
        return [[[swatch(trace.mark, traceColour(trace)), name], [...ends].join(" to ")]];
      });
    return {
      xAxis: { ...axisOption(x, points.map((point) => point[0]), width), ...(isCategorical(x) && { boundaryGap: stacked }) },
      yAxis: axisOption(y, stacked ? [1] : points.flatMap((point) => point.slice(1))),
      series: traces.flatMap(seriesOf),
      tooltip: {
        trigger: "axis",
        axisPointer: { axis: "x", snap: true, lineStyle: { color: css("--soft") } },
        formatter: ([{ value: [at] }]) => tip([[[x.title], show(x, at)], ...linesAt(at)]),
      },
    };
  }

  /** A map's colours run over this range. A share always uses the whole, so that maps compare. */
  function mapRange({ value, cells }) {
    if (isCategorical(value)) return [0, value.categories.length - 1];
    return [0, value.unit === "share" ? 1 : Math.ceil(cells.reduce((most, cell) => Math.max(most, cell[2]), 1))];
  }

  const mapColours = ({ value }) =>
    isCategorical(value) ? colours("--series").slice(0, value.categories.length) : colours("--ramp");

  function mapOption(plot, width) {
    const { x, y, value, cells } = plot;
    const [min, max] = mapRange(plot);
    return {
      xAxis: { ...axisOption(x, [], width), axisLine: { show: false } },
      yAxis: { ...axisOption(y, []), name: y.title, inverse: true, splitLine: { show: false } },
      visualMap: { type: "continuous", show: false, min, max, inRange: { color: mapColours(plot) } },
      series: [{
        type: "heatmap",
        data: cells.filter((cell) => cell[2] !== null),
        progressive: 0,
        itemStyle: { borderColor: css("--card"), borderWidth: cells.length > 1500 ? 0.5 : 1.5 },
        emphasis: { itemStyle: { borderColor: css("--ink") } },
      }],
      tooltip: { formatter: ({ value: cell }) => tip([x, y, value].map((axis, at) => [[axis.title], show(axis, cell[at])])) },
    };
  }

  function optionOf(plot, hidden, width) {
    const option = plot.kind === "map" ? mapOption(plot, width) : tracesOption(plot, hidden, width);
    const look = { confine: true, backgroundColor: css("--card"), borderColor: css("--rule"), textStyle: { color: css("--ink") } };
    return {
      ...option,
      animation: false,
      textStyle: { fontFamily: getComputedStyle(document.body).fontFamily },
      grid: { left: 2, right: 8, top: 10, bottom: 2, outerBoundsMode: "same" },
      tooltip: { ...look, transitionDuration: 0, ...option.tooltip },
    };
  }

  // Legends are HTML, which wraps on a phone where ECharts' own would overlap the plot.

  function mapLegend(plot) {
    const shades = mapColours(plot);
    if (isCategorical(plot.value)) {
      return plot.value.categories.map((name, index) => element("span", "", swatch("bars", shades[index]), name));
    }
    const ramp = swatch("ramp", "");
    ramp.style.background = `linear-gradient(to right, ${shades})`;
    const [low, high] = mapRange(plot).map((end) => show(plot.value, end));
    return [element("span", "", plot.value.title), element("span", "", low, ramp, high)];
  }

  function tracesLegend({ traces }, hidden, redraw) {
    const firsts = traces.filter((trace, index) => traces.findIndex(({ name }) => name === trace.name) === index);
    return firsts.map((trace) => {
      const flip = () => {
        if (!hidden.delete(trace.name)) hidden.add(trace.name);
        redraw();
      };
      return toggle(!hidden.has(trace.name), flip, swatch(trace.mark, traceColour(trace)), trace.name);
    });
  }

  /** Replaces a row of buttons, and keeps the keyboard's place in it. */
  function refill(row, children) {
    const focused = [...row.children].indexOf(document.activeElement);
    row.replaceChildren(...children);
    children[focused]?.focus();
  }

  /** Sets up one figure, and returns the function that draws it. */
  function mount(figure) {
    const plots = JSON.parse(figure.querySelector("script").textContent);
    const [buttons, legend, canvas] = ["switch", "legend", "plot"].map((name) => element("div", name));
    figure.append(...(plots.length > 1 ? [buttons] : []), legend, canvas);
    canvas.setAttribute("role", "img");
    canvas.setAttribute("aria-label", figure.querySelector("h3").textContent);
    const chart = echarts.init(canvas, null, { renderer: "svg" });
    const hidden = new Set();
    let chosen = 0;

    function draw() {
      const plot = plots[chosen][1];
      const choose = (index) => () => {
        chosen = index;
        draw();
      };
      refill(buttons, plots.map(([name], index) => toggle(index === chosen, choose(index), name)));
      refill(legend, plot.kind === "map" ? mapLegend(plot) : tracesLegend(plot, hidden, draw));
      const rows = plot.y.categories.length;
      const height = rows ? Math.min(600, Math.max(180, 60 + 18 * rows)) : printing ? 190 : 250;
      canvas.style.height = `${height}px`;
      const width = printing ? PRINT_WIDTHS[figure.classList.contains("wide") ? "wide" : "half"] : canvas.clientWidth;
      chart.resize({ width, height });
      chart.setOption(optionOf(plot, hidden, width), true);
    }
    new ResizeObserver(() => printing || canvas.clientWidth === chart.getWidth() || requestAnimationFrame(draw)).observe(canvas);
    return draw;
  }

  // Theme and print

  const systemDark = matchMedia("(prefers-color-scheme: dark)");
  const themeButton = document.getElementById("theme");
  const draws = [...document.querySelectorAll("figure")].map(mount);
  let chosenDark = null;
  let printing = false;
  const isDark = () => chosenDark ?? systemDark.matches;

  function paint() {
    root.dataset.theme = isDark() && !printing ? "dark" : "light";
    themeButton.textContent = isDark() ? "Light theme" : "Dark theme";
    draws.forEach((draw) => draw());
  }

  themeButton.hidden = false;
  themeButton.onclick = () => {
    chosenDark = !isDark();
    paint();
  };
  systemDark.addEventListener("change", paint);

  let folded = [];
  addEventListener("beforeprint", () => {
    printing = true;
    folded = [...document.querySelectorAll(".table:not([open])")];
    folded.forEach((table) => (table.open = true));
    paint();
  });
  addEventListener("afterprint", () => {
    printing = false;
    folded.forEach((table) => (table.open = false));
    paint();
  });
  paint();
})();
