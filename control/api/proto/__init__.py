"""The gRPC contracts. hatch_build.py compiles them to gateway_pb2 and operations_pb2."""
