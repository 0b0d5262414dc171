// The viewers: from a slide to its nuclei, and maps of points. They draw in SVG, with the helpers of report.js.
"use strict"

const SIDE = 500 // of a pane, in its own units
const MOST_ZOOM = 16
const DRAG_FROM_PX = 5 // a shorter movement is a click
const PALE = 0.12 // the opacity of a nucleus's fill

// A square window on a drawing, to zoom and move. What is in `world` is placed in the drawing's own units.
class Pane {
  constructor(element, viewer) {
    this.svg = element.querySelector("svg")
    this.about = element.querySelector(".about")
    this.buttons = element.querySelectorAll("[data-zoom]")
    this.world = svg("g", { fill: "none", "stroke-linejoin": "round", "stroke-linecap": "round" })
    this.onTop = svg("g")
    this.svg.setAttribute("viewBox", `0 0 ${SIDE} ${SIDE}`)
    this.svg.append(this.world, this.onTop)
    this.drawOnTop = () => []
    this.tell = () => []
    this.choose = () => {}
    for (const button of this.buttons) button.addEventListener("click", () => this.zoomBy(Number(button.dataset.zoom)))
    this.svg.addEventListener("wheel", event => this.wheel(event), { passive: false })
    this.svg.addEventListener("dblclick", event => this.zoomBy(2, this.pointAt(event)))
    this.svg.addEventListener("pointerdown", event => (this.grip = { event, last: event, dragged: false }))
    this.svg.addEventListener("pointermove", event => viewer.showTip(event, this.drag(event) ? [] : this.tell(event)))
    this.svg.addEventListener("pointerleave", event => event.pointerType === "mouse" && viewer.showTip(event, this.tell(null)))
    this.svg.addEventListener("click", event => {
      if (this.grip?.dragged) return
      this.choose(event)
      viewer.showTip(event, this.tell(event))
    })
  }

  // `box` is [x, y, width, height] of the drawing, and `mpp` its scale if it is tissue.
  show(box, mpp, ...children) {
    this.box = box
    this.mpp = mpp
    this.world.replaceChildren(...children)
    this.zoom = 1
    this.moveTo(box[0], box[1])
  }

  get scale() {
    return (this.zoom * SIDE) / Math.max(this.box[2], this.box[3])
  }

  toPane(x, y) {
    return [(x - this.centre[0]) * this.scale + SIDE / 2, (y - this.centre[1]) * this.scale + SIDE / 2]
  }

  pointAt(event) {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.world.getScreenCTM().inverse())
    return [point.x, point.y]
  }

  moveTo(x, y) {
    const half = SIDE / 2 / this.scale
    const within = (value, start, size) =>
      size <= 2 * half ? start + size / 2 : Math.min(Math.max(value, start + half), start + size - half)
    this.centre = [within(x, this.box[0], this.box[2]), within(y, this.box[1], this.box[3])]
    this.redraw()
  }

  zoomBy(factor, fixed = this.centre) {
    const before = this.zoom
    this.zoom = Math.min(MOST_ZOOM, Math.max(1, before * factor))
    this.moveTo(...fixed.map((value, axis) => value + ((this.centre[axis] - value) * before) / this.zoom))
  }

  wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return // the plain wheel scrolls the page
    event.preventDefault()
    this.zoomBy(Math.exp(-event.deltaY / 250), this.pointAt(event))
  }

  drag(event) {
    const grip = this.grip
    if (!grip || !event.buttons || this.zoom === 1) return false
    grip.dragged ||= Math.hypot(event.clientX - grip.event.clientX, event.clientY - grip.event.clientY) > DRAG_FROM_PX
    if (!grip.dragged) return false
    const from = this.pointAt(grip.last)
    const to = this.pointAt(event)
    grip.last = event
    this.moveTo(this.centre[0] + from[0] - to[0], this.centre[1] + from[1] - to[1])
    return true
  }

  redraw() {
    const [x, y] = this.toPane(0, 0)
    this.world.setAttribute("transform", `translate(${x} ${y}) scale(${this.scale})`)
    for (const group of this.world.querySelectorAll("[data-line]")) {
      const width = Number(group.dataset.line) / this.scale // lines keep their width at any zoom
      group.setAttribute("stroke-width", width)
      if (group.dataset.dashed) group.setAttribute("stroke-dasharray", `${2 * width} ${2 * width}`)
    }
    this.onTop.replaceChildren(...this.drawOnTop(), ...(this.mpp ? [this.scaleBar()] : []))
    this.svg.classList.toggle("zoomed", this.zoom > 1)
    for (const button of this.buttons) button.disabled = this.zoom === (button.dataset.zoom > 1 ? MOST_ZOOM : 1)
  }

  scaleBar() {
    const longest = ((SIDE / 4) * this.mpp) / this.scale
    const power = 10 ** Math.floor(Math.log10(longest))
    const lengthUm = [5, 2, 1].map(step => step * power).find(length => length <= longest)
    const length = (lengthUm / this.mpp) * this.scale
    return svg("g", { class: "scale-bar", "pointer-events": "none" },
      svg("rect", { x: 6, y: SIDE - 38, width: length + 12, height: 32, fill: "#fff", opacity: 0.85 }),
      svg("rect", { x: 12, y: SIDE - 16, width: length, height: 4 }),
      svg("text", { x: 12, y: SIDE - 21, "font-size": 13 }, lengthUm >= 1000 ? `${lengthUm / 1000} mm` : `${lengthUm} µm`))
  }
}

// What both viewers have: panes, a key whose entries hide their layers, a tip, and downloads of what is in view.
class Viewer {
  constructor(figure) {
    this.figure = figure
    this.panes = [...figure.querySelectorAll(".pane")].map(element => new Pane(element, this))
    this.tip = figure.querySelector(".tip")
    this.unticked = new Set()
    addEventListener("scroll", () => (this.tip.hidden = true), { passive: true })
    offerPicture(figure, () => this.picture())
  }

  read(number) {
    return JSON.parse(this.figure.querySelectorAll("script")[number].textContent)
  }

  // Each entry is {id, name, swatch, colours}. It hides the groups whose data-layer is its id.
  showKey(entries) {
    this.entries = entries
    const labels = entries.map(({ id, name, swatch }) => {
      const box = html("input", { type: "checkbox", checked: !this.unticked.has(id) })
      box.addEventListener("change", () => {
        if (box.checked) this.unticked.delete(id)
        else this.unticked.add(id)
        this.hideUnticked()
      })
      return html("label", { className: "entry" }, box, swatch, name)
    })
    this.figure.querySelector(".key").replaceChildren(...labels)
    this.hideUnticked()
  }

  hideUnticked() {
    for (const group of this.figure.querySelectorAll("[data-layer]")) {
      group.setAttribute("display", this.unticked.has(group.dataset.layer) ? "none" : "inline")
    }
  }

  showTip(event, lines) {
    this.tip.hidden = !lines.length
    if (!lines.length) return
    this.tip.replaceChildren(...lines)
    const frame = this.figure.getBoundingClientRect()
    const gap = 16
    const right = event.clientX - frame.left + gap
    const left = right + this.tip.offsetWidth > frame.width ? right - 2 * gap - this.tip.offsetWidth : right
    const top = Math.min(event.clientY + gap, innerHeight - this.tip.offsetHeight) - frame.top
    Object.assign(this.tip.style, { left: `${Math.max(0, left)}px`, top: `${top}px` })
  }

  picture() {
    const step = SIDE + 10
    const sheet = new Sheet(step * this.panes.length - 10)
    const heights = this.panes.map((pane, number) => {
      const layers = [pane.world, pane.onTop].map(layer => layer.cloneNode(true))
      sheet.parts.push(svg("svg", { x: number * step, width: SIDE, height: SIDE }, ...layers))
      return sheet.write(pane.about.textContent, number * step, SIDE, SIDE)
    })
    sheet.height = SIDE + Math.max(...heights)
    const shown = this.entries.filter(({ id }) => !this.unticked.has(id))
    sheet.addKey(shown.flatMap(({ name, colour, forPaper }) => forPaper ?? [{ name, colour }]))
    return sheet.picture(this.fileName())
  }
}

function swatch(...shapes) {
  return svg("svg", { width: 16, height: 16 }, ...shapes)
}

function filledSwatch(colour) {
  return swatch(svg("rect", { x: 1, y: 1, width: 14, height: 14, rx: 7, fill: colour, stroke: "#777" }))
}

function told(title, ...lines) {
  return [html("b", {}, title), ...lines.filter(Boolean).map(line => html("span", {}, line))]
}

function dots(points, colour, size) {
  return svg("path", { d: points.map(([x, y]) => `M${x} ${y}h.001`).join(""), stroke: colour, "data-line": size })
}

class SlideViewer extends Viewer {
  constructor(figure) {
    super(figure)
    this.overview = this.panes[0]
    this.closeUp = this.panes[1]
    for (const pane of this.panes) pane.tell = event => this.tell(event)
    this.overview.drawOnTop = () => this.fieldFrames()
    this.overview.choose = event => this.chooseAt(event)
    const menu = figure.querySelector("select")
    menu.addEventListener("change", () => this.openSlide(menu.selectedIndex))
    this.openSlide(menu.selectedIndex)
  }

  fileName() {
    return `${this.slide.name} field ${this.chosen + 1}`
  }

  openSlide(number) {
    const slide = (this.slide = this.read(number))
    this.chosen = 0
    const sample = slide.classes.map(({ colour, points }, id) =>
      svg("g", { "data-layer": this.classId(id), "pointer-events": "none" }, dots(points, colour, 2.6)))
    const tissue = svgImage(slide.picture, ...slide.box)
    this.overview.show(slide.box, slide.mpp, tissue, ...this.evidence(), svg("g", { "data-layer": "dots" }, ...sample), ...this.layers())
    this.overview.about.textContent = slide.about
    const buttons = slide.fields.map((field, number) =>
      html("button", { title: field.about, onclick: () => this.openField(number) }, String(number + 1)))
    this.figure.querySelector(".fields").replaceChildren("Field", ...buttons)
    const isFirst = !this.entries
    if (isFirst && (slide.evidence || slide.layers.length)) this.unticked.add("dots") // they would cover these
    this.openField(0)
    this.showKey([...this.classEntries(), ...this.layerEntries(), ...this.evidenceEntries()])
  }

  openField(number) {
    this.chosen = number
    const field = this.slide.fields[number]
    const [x, y, width, height] = field.box
    const drawn = [svgImage(field.picture, ...field.box), ...this.nuclei(field), ...this.layers()]
    const window = svg("svg", { x, y, width, height, viewBox: field.box.join(" ") }, ...drawn) // cuts off what sticks out
    this.closeUp.show(field.box, this.slide.mpp, window)
    this.closeUp.about.textContent = `Field ${number + 1}: ${field.about}`
    this.figure.querySelectorAll(".fields button").forEach((button, other) => button.setAttribute("aria-pressed", other === number))
    this.overview.moveTo(x + width / 2, y + height / 2)
    this.hideUnticked()
  }

  // A field of a whole slide is a speck, so its frame has a least size.
  frameOf(field) {
    const leastSide = 12
    const [x, y, width, height] = field.box
    const [centreX, centreY] = this.overview.toPane(x + width / 2, y + height / 2)
    const [across, down] = [width, height].map(side => Math.max(leastSide, side * this.overview.scale))
    return { x: centreX - across / 2, y: centreY - down / 2, width: across, height: down }
  }

  fieldFrames() {
    const boxes = this.slide.fields.map(field => this.frameOf(field))
    const frames = boxes.map((frame, number) => {
      const isChosen = number === this.chosen
      const line = isChosen ? 3 : 1
      const place = frame.width > 40 ? { x: frame.x + 6, y: frame.y + 17 } : { x: frame.x + frame.width + 3, y: frame.y + 10 }
      const isNear = other => Math.abs(other.x - frame.x) < 24 && Math.abs(other.y - frame.y) < 14
      const isCrowded = !isChosen && [boxes[this.chosen], ...boxes.slice(0, number)].some(isNear)
      const name = isCrowded ? "" : String(number + 1) // it appears on zooming in
      const label = { ...place, "font-size": 13, "font-weight": isChosen ? "bold" : "normal" }
      return svg("g", { class: isChosen ? "frame chosen" : "frame", cursor: "pointer" },
        svg("rect", { ...frame, fill: "none", stroke: isChosen ? "#FFF000" : "#fff", "stroke-width": 2 * line + 1, "pointer-events": "all" }),
        svg("rect", { ...frame, fill: "none", stroke: "#000", "stroke-width": line }),
        svg("text", { ...label, stroke: "#fff", "stroke-width": 3 }, name),
        svg("text", label, name))
    })
    const chosen = frames.splice(this.chosen, 1)
    return [...frames.reverse(), ...chosen] // the last is drawn on top
  }

  // A click opens the nearest field, so that a finger need not hit a small frame.
  chooseAt(event) {
    const [x, y] = this.overview.pointAt(event)
    const distances = this.slide.fields.map(({ box }) => Math.hypot(box[0] + box[2] / 2 - x, box[1] + box[3] / 2 - y))
    const nearest = distances.indexOf(Math.min(...distances))
    if (nearest !== this.chosen) this.openField(nearest)
  }

  classId(number) {
    return `class ${this.slide.classes[number].name}`
  }

  nuclei(field) {
    const groups = this.slide.classes.map(({ colour }, number) =>
      svg("g", { "data-layer": this.classId(number), "data-line": 1.3, stroke: colour, fill: colour, "fill-opacity": PALE }))
    for (const [number, d, ...values] of field.nuclei) {
      const outline = svg("path", { d, class: "nucleus" })
      const facts = () => values.map((value, column) => value && `${this.slide.facts[column]}${value}`)
      outline.tell = () => told(this.slide.classes[number].name, ...facts())
      groups[number].append(outline)
    }
    return groups
  }

  layers() {
    return this.slide.layers.map(layer => {
      const shapes = layer.shapes.map(([d, colour, note, isArea]) => {
        const shape = svg("path", { d, stroke: colour, class: "shape", "pointer-events": "all" })
        if (!isArea) shape.setAttribute("stroke-dasharray", "none")
        shape.note = note
        shape.tell = () => told(layer.name, note)
        return shape
      })
      return svg("g", { "data-layer": `layer ${layer.name}`, "data-line": 2, "data-dashed": layer.dashed ? "yes" : "" }, ...shapes)
    })
  }

  evidence() {
    const map = this.slide.evidence
    if (!map) return []
    const patches = map.patches.map(([x, y, value]) => {
      const fill = value > 0 ? map.towards.colour : map.against.colour
      const tint = map.tint * Math.min(1, Math.abs(value) / map.fullScale)
      const patch = svg("rect", { x, y, width: map.side, height: map.side, fill, "fill-opacity": tint, class: "patch" })
      patch.tell = () => told(`Evidence ${value > 0 ? "+" : ""}${value}`, value && (value > 0 ? map.towards : map.against).name)
      return patch
    })
    return [svg("g", { "data-layer": "evidence", "data-line": 0.4, stroke: "#000", "stroke-opacity": 0.25 }, ...patches)]
  }

  classEntries() {
    const entries = this.slide.classes.map(({ name, colour, count }, number) => (
      { id: this.classId(number), name: `${name} (${count.toLocaleString("en")})`, colour, swatch: filledSwatch(colour) }))
    const asDots = { id: "dots", name: "nuclei on the overview", swatch: " ", forPaper: [] }
    return entries.length ? [...entries, asDots] : []
  }

  layerEntries() {
    return this.slide.layers.map(({ name, colour, dashed }) => {
      const line = { x: 1, y: 1, width: 14, height: 14, fill: "none", stroke: colour, "stroke-width": 2 }
      return { id: `layer ${name}`, name, colour, swatch: swatch(svg("rect", { ...line, "stroke-dasharray": dashed ? 3 : 0 })) }
    })
  }

  evidenceEntries() {
    const map = this.slide.evidence
    if (!map) return []
    const steps = [-1, -0.66, -0.33, 0, 0.33, 0.66, 1].map((strength, number) => {
      const fill = strength > 0 ? map.towards.colour : map.against.colour
      return svg("rect", { x: 14 * number, width: 14, height: 14, fill, "fill-opacity": map.tint * Math.abs(strength), stroke: "#999" })
    })
    const against = `${map.against.name} (−${map.fullScale})`
    const towards = `${map.towards.name} (+${map.fullScale})`
    const scale = html("span", {}, ` evidence: ${against}`, svg("svg", { width: 98, height: 14 }, ...steps))
    const forPaper = [{ name: against, colour: map.against.colour }, { name: towards, colour: map.towards.colour }]
    return [{ id: "evidence", name: towards, swatch: scale, forPaper }]
  }

  // All that lies under the pointer: a nucleus first, then whatever else has something to add.
  tell(event) {
    const mostThings = 4
    const things = event ? document.elementsFromPoint(event.clientX, event.clientY).filter(element => element.tell) : []
    const nucleus = things.find(thing => thing.matches(".nucleus"))
    this.lit?.classList.remove("lit")
    this.lit = nucleus
    nucleus?.classList.add("lit")
    const others = things.filter(thing => !thing.matches(".nucleus") && (thing.note || !nucleus))
    return [...(nucleus ? [nucleus] : []), ...others].slice(0, mostThings).flatMap(thing => thing.tell())
  }
}

class PointViewer extends Viewer {
  constructor(figure) {
    super(figure)
    this.map = this.read(0)
    this.pane = this.panes[0]
    const { classes, side, about } = this.map
    const count = classes.reduce((sum, { points }) => sum + points.length, 0)
    const size = count > 300 ? 5 : 10
    const groups = classes.map(({ name, colour, points }) =>
      svg("g", { "data-layer": name }, dots(points, "#555", size + 1), dots(points, colour, size)))
    this.pane.show([0, 0, side, side], null, ...groups)
    this.pane.about.textContent = about
    this.pane.tell = event => (event ? this.tell(event) : [])
    this.showKey(classes.map(({ name, colour, points }) => (
      { id: name, name: `${name} (${points.length.toLocaleString("en")})`, colour, swatch: filledSwatch(colour) })))
  }

  fileName() {
    return "map"
  }

  tell(event) {
    const [x, y] = this.pane.pointAt(event)
    let reach = 14 / this.pane.scale
    let nearest = null
    for (const group of this.map.classes.filter(({ name }) => !this.unticked.has(name))) {
      for (const point of group.points) {
        const distance = Math.hypot(point[0] - x, point[1] - y)
        if (distance < reach) {
          reach = distance
          nearest = { label: group.name, name: point[2], picture: point[3] }
        }
      }
    }
    if (!nearest) return []
    const picture = nearest.picture ? [html("img", { src: nearest.picture, alt: "" })] : []
    return [...picture, ...told(nearest.label, nearest.name)]
  }
}

for (const figure of document.querySelectorAll(".of-slides")) new SlideViewer(figure)
for (const figure of document.querySelectorAll(".of-points")) new PointViewer(figure)
