//! Strided views. Transposing, slicing and most reshaping change a view and move no data.

use std::ops::Range;

use fewmul_ir::{index, ops::Span};

/// Names one buffer of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// A tensor's place in a buffer. The axes are in ONNX's order, whatever the order in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// The buffer.
    pub buffer: BufferId,
    /// Where its first element lies. Like the strides, it counts elements.
    pub offset: usize,
    /// Its sizes.
    pub shape: Vec<usize>,
    /// Zero repeats an axis, and a negative stride reverses it.
    pub strides: Vec<isize>,
}

/// An order of axes in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// ONNX's own order, at any rank, which inputs and outputs have.
    Nchw,
    /// The channels innermost, with any distance from one pixel to the next.
    Nhwc,
}

impl Layout {
    /// The axes from outermost to innermost.
    pub fn order(self, rank: usize) -> Vec<usize> {
        match self {
            Self::Nhwc if rank > 2 => [0].into_iter().chain(2..rank).chain([1]).collect(),
            _ => (0..rank).collect(),
        }
    }
}

impl View {
    /// A whole buffer, without gaps.
    pub fn dense(buffer: BufferId, shape: &[usize], layout: Layout) -> Self {
        Self::in_order(buffer, shape, &layout.order(shape.len()))
    }

    /// A whole buffer, with the axes in memory in `order`, from outermost to innermost.
    pub fn in_order(buffer: BufferId, shape: &[usize], order: &[usize]) -> Self {
        let stored: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        let mut strides = vec![0; shape.len()];
        for (&axis, stride) in order.iter().zip(index::strides(&stored)) {
            strides[axis] = stride as isize;
        }
        Self { buffer, offset: 0, shape: shape.to_vec(), strides }
    }

    /// The axes from outermost to innermost in memory. Those that take no room count as outer.
    pub fn order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.shape.len()).collect();
        let reach = |axis: usize| {
            Some(self.strides[axis].unsigned_abs()).filter(|&s| s > 0 && self.shape[axis] > 1)
        };
        order.sort_by_key(|&axis| std::cmp::Reverse(reach(axis).unwrap_or(usize::MAX)));
        order
    }

    /// The number of its elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// How far the element at `index` lies from the first.
    pub fn distance(&self, index: &[usize]) -> isize {
        index.iter().zip(&self.strides).map(|(&i, stride)| i as isize * stride).sum()
    }

    /// Where the element at `index` lies in the buffer.
    pub fn position(&self, index: &[usize]) -> usize {
        self.offset.wrapping_add_signed(self.distance(index))
    }

    /// The smallest range of the buffer that holds every element.
    pub fn extent(&self) -> Range<isize> {
        let mut extent = self.offset as isize..self.offset as isize + 1;
        for (&size, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = (size as isize - 1) * stride;
            extent = extent.start + reach.min(0)..extent.end + reach.max(0);
        }
        extent
    }

    /// Whether kernels that want `layout` can use the view as it is.
    pub fn has(&self, layout: Layout) -> bool {
        match layout {
            Layout::Nchw => self.reshape(&[self.elements()]).is_some_and(|flat| flat.is_unit(0)),
            Layout::Nhwc => self.pixel_stride().is_some(),
        }
    }

    /// Whether `axis` is contiguous.
    pub fn is_unit(&self, axis: usize) -> bool {
        self.shape[axis] == 1 || self.strides[axis] == 1
    }

    /// The distance between pixels, if they are evenly spaced and their channels are contiguous.
    pub fn pixel_stride(&self) -> Option<usize> {
        let channels = *self.shape.get(1)?;
        let stored = self.permute(&Layout::Nhwc.order(self.shape.len()));
        let matrix = stored.reshape(&[self.elements() / channels, channels])?;
        let stride = if matrix.shape[0] == 1 { channels as isize } else { matrix.strides[0] };
        usize::try_from(stride).ok().filter(|_| matrix.is_unit(1))
    }

    /// Axis `i` of the result is axis `order[i]`.
    pub fn permute(&self, order: &[usize]) -> Self {
        let shape = order.iter().map(|&axis| self.shape[axis]).collect();
        let strides = order.iter().map(|&axis| self.strides[axis]).collect();
        Self { shape, strides, ..*self }
    }

    /// A part of one axis.
    pub fn slice(&self, axis: usize, span: Span) -> Self {
        let mut view = self.clone();
        view.offset = self.offset.wrapping_add_signed(span.start as isize * self.strides[axis]);
        view.shape[axis] = span.count;
        view.strides[axis] *= span.step;
        view
    }

    /// Repeats the view to fill `shape`, which it must broadcast to.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut strides = vec![0; shape.len() - self.shape.len()];
        let own = self.shape.iter().zip(&self.strides);
        strides.extend(own.map(|(&size, &stride)| if size == 1 { 0 } else { stride }));
        Self { shape: shape.to_vec(), strides, ..*self }
    }

    /// The view with one element on each axis that it repeats.
    pub fn without_repeats(&self) -> Self {
        let once = |(&size, &stride): (&usize, &isize)| if stride == 0 { 1 } else { size };
        Self { shape: self.shape.iter().zip(&self.strides).map(once).collect(), ..self.clone() }
    }

    /// The same elements in the same logical order, if strides can express that.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut old = self.shape.iter().zip(&self.strides).filter(|(size, _)| **size != 1).rev();
        let mut strides = vec![0; shape.len()];
        // From the innermost axis out: what is left of the current evenly spaced run of elements.
        let (mut run, mut stride) = (1, 0);
        for (axis, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            while run % size != 0 {
                let (&next_size, &next_stride) = old.next()?;
                if run == 1 {
                    stride = next_stride;
                } else if next_stride != stride * run as isize {
                    return None;
                }
                run *= next_size;
            }
            strides[axis] = stride;
            (run, stride) = (run / size, stride * size as isize);
        }
        Some(Self { shape: shape.to_vec(), strides, ..*self })
    }
}

/// Rewrites views of one shape with as few axes as they all allow, in the first one's memory order.
pub fn simplify(views: &mut [View]) {
    let first = &views[0];
    let mut order: Vec<_> = (0..first.shape.len()).filter(|&axis| first.shape[axis] != 1).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(first.strides[axis]));
    views.iter_mut().for_each(|view| *view = view.permute(&order));
    for inner in (1..order.len()).rev() {
        let joins = |v: &View| v.strides[inner - 1] == v.strides[inner] * v.shape[inner] as isize;
        if views.iter().all(joins) {
            for view in &mut *views {
                view.shape[inner] *= view.shape[inner - 1];
                view.shape.remove(inner - 1);
                view.strides.remove(inner - 1);
            }
        }
    }
    // Kernels work on matrices.
    for view in views {
        while view.shape.len() < 2 {
            view.shape.insert(0, 1);
            view.strides.insert(0, 1);
        }
    }
}
