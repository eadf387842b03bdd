"""The vector code generator. It knows instruction sets, and no runtime."""
