;; y = x / (1 + |x|), four floats at a time.
(module
  (import "env" "memory" (memory 0))
  ;; A block is padded to 64 bytes, so the last vector may run past `count`.
  (func (export "softsign") (param $x i32) (param $y i32) (param $count i32)
    (local $v v128)
    (block $done
      (loop $next
        (br_if $done (i32.le_s (local.get $count) (i32.const 0)))
        (local.set $v (v128.load (local.get $x)))
        (v128.store (local.get $y)
          (f32x4.div (local.get $v)
            (f32x4.add (f32x4.splat (f32.const 1)) (f32x4.abs (local.get $v)))))
        (local.set $x (i32.add (local.get $x) (i32.const 16)))
        (local.set $y (i32.add (local.get $y) (i32.const 16)))
        (local.set $count (i32.sub (local.get $count) (i32.const 4)))
        (br $next)))))
