"""Control flow. At load, both of its forms become nodes that hold blocks, and those become steps.

library        While, If and calls over functions  ->  nodes with blocks; calls are inlined
frames         Enter ... Exit                      ->  a While node
conditionals   Switch ... Merge                    ->  an If node
running        such a node  ->  the kernel Scan, While or Cond, or else its steps one by one
"""
