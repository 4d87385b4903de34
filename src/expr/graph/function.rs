//! The element-wise functions that have no opcode, and are composed of those that do.

macro_rules! functions {
    ($($function:ident: $name:literal, $needs_floats:literal;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Function {
            $($function,)*
        }

        impl Function {
            pub fn name(self) -> &'static str {
                match self {
                    $(Function::$function => $name,)*
                }
            }

            /// If not, it takes any numbers.
            pub fn needs_floats(self) -> bool {
                match self {
                    $(Function::$function => $needs_floats,)*
                }
            }
        }
    };
}

functions! {
    LogAddExp: "logaddexp", true;
    NextAfter: "nextafter", true;
    Trunc: "trunc", false;
    Remainder: "remainder", false;
    FloorDivide: "floor_divide", false;
    IntegerPow: "pow", false;
}
