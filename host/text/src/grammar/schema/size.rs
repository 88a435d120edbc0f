//! Bounds what llguidance makes of an intersection of schemas. It multiplies their options out, so
//! a few lines of `allOf` and `anyOf` can stand for millions of copies.

/// Upper bounds on a schema, with its references expanded.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub nodes: usize,
    /// The most options for any one value. Each gets a copy of the other schema.
    options: usize,
    /// The nodes that hold for any property or item, and are copied for each that the other names.
    wildcard_nodes: usize,
    pub is_recursive: bool,
    /// It has `multipleOf`. The common multiple of two could overflow.
    pub has_divisor: bool,
}

impl Size {
    pub const LEAF: Self =
        Self { nodes: 1, options: 1, wildcard_nodes: 0, is_recursive: false, has_divisor: false };
    pub const RECURSIVE: Self = Self { is_recursive: true, ..Self::LEAF };

    pub fn any_of(sizes: impl IntoIterator<Item = Self>) -> Self {
        let add = |sum: Self, size: Self| Self {
            options: sum.options.saturating_add(size.options),
            ..sum.holding(size)
        };
        let sum = sizes.into_iter().fold(Self { options: 0, ..Self::LEAF }, add);
        Self { options: sum.options.max(1), ..sum }
    }

    /// With a property or an item of this size.
    pub fn holding(self, child: Self) -> Self {
        Self {
            nodes: self.nodes.saturating_add(child.nodes),
            options: self.options.max(child.options),
            wildcard_nodes: self.wildcard_nodes.max(child.wildcard_nodes),
            is_recursive: self.is_recursive || child.is_recursive,
            has_divisor: self.has_divisor || child.has_divisor,
        }
    }

    /// As the schema of any number of properties or items.
    pub fn as_wildcard(self) -> Self {
        Self { wildcard_nodes: self.nodes, ..self }
    }

    pub fn intersected(self, other: Self) -> Self {
        let copies = |of: Self, by: Self| {
            of.nodes.saturating_mul(by.options.saturating_add(by.wildcard_nodes))
        };
        Self {
            nodes: copies(self, other).saturating_add(copies(other, self)),
            options: self.options.saturating_mul(other.options),
            wildcard_nodes: self.wildcard_nodes.saturating_add(other.wildcard_nodes),
            is_recursive: self.is_recursive || other.is_recursive,
            has_divisor: self.has_divisor || other.has_divisor,
        }
    }
}
