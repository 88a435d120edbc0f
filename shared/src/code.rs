//! Macros for ids and codes on the wire. They are newtypes, not enums, so that any bits are a value.

/// Declares a 32-bit index that cannot pass for another.
macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(bytemuck::Pod, bytemuck::Zeroable, serde::Serialize, serde::Deserialize)]
        #[repr(transparent)]
        pub struct $name(pub u32);

        impl $name {
            /// Stands where an optional id is absent.
            pub const NONE: Self = Self(u32::MAX);

            /// The id, unless it is [`NONE`](Self::NONE).
            pub fn get(self) -> Option<Self> {
                (self != Self::NONE).then_some(self)
            }

            /// The id as an index into its table.
            pub const fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

/// Declares a 32-bit word with named values.
macro_rules! code {
    ($(#[$doc:meta])* $name:ident { $($(#[$value_doc:meta])* $value:ident = $bits:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[derive(bytemuck::Pod, bytemuck::Zeroable, serde::Serialize, serde::Deserialize)]
        #[repr(transparent)]
        pub struct $name(u32);

        impl $name {
            $($(#[$value_doc])* pub const $value: Self = Self($bits);)*

            /// Whether the word is one of the named values.
            pub const fn is_known(self) -> bool {
                $(self.0 == $bits)||*
            }
        }
    };
}
